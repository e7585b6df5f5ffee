"""The examples of docs/replay.md, and the metadata of the buffer's standalone package."""

import os
import tomllib

import numpy as np
import pytest
import torch
from documents import ROOT, read_python_blocks
from reference_replay import are_batches_equal, are_episodes_equal, get_all_transitions

from dqn_replay import ReplayBuffer


def run_example(marker, namespace):
    (source,) = [block for block in read_python_blocks("replay.md") if marker in block]
    exec(source, namespace)
    return namespace


@pytest.fixture
def namespace():
    """The variables of the same-step autoreset example, whose CartPole buffer the later examples read."""
    return run_example("SameStep", {"np": np, "ReplayBuffer": ReplayBuffer})


def test_sequences_example(namespace):
    run_example("mean_reward", namespace)
    assert np.array_equal(namespace["sequences"].obs[:, 0], namespace["batch"].obs)
    assert namespace["mean_reward"] == 1


def test_burn_in_example(namespace):
    run_example("burn_in", namespace)
    assert np.array_equal(namespace["training_obs"][:, 0], namespace["batch"].obs)
    assert namespace["burn_in_obs"].shape == (32, 4, 1, 4)
    assert np.array_equal(namespace["burn_in_mask"], namespace["burn_in_obs"].any(axis=(2, 3)))
    assert namespace["training_mask"][:, 0].all()


@pytest.mark.filterwarnings("ignore:.* is set to None")
def test_minari_round_trip(namespace, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    run_example("import minari", namespace)
    replay, offline = namespace["replay"], namespace["offline"]
    episodes = [episode for episode in replay.iterate_episodes() if episode.complete]
    assert len(episodes) >= 4
    assert all(are_episodes_equal(*pair) for pair in zip(offline.iterate_episodes(), episodes, strict=True))
    length = len(episodes[0].actions)
    first_episode = get_all_transitions(offline).ids[:length]
    assert are_batches_equal(offline.get(first_episode)[:6], replay.get(4 * first_episode)[:6])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_data_loader_batches_differ_between_workers_and_epochs(namespace):
    def read_epoch():
        return [tuple(batch.ids.tolist()) for batch in namespace["loader"]]

    torch.manual_seed(1)
    last_batch = run_example("DataLoader", namespace)["batch"]
    second_epoch = read_epoch()
    torch.manual_seed(1)
    first_epoch = read_epoch()
    assert first_epoch[-1] == tuple(last_batch.ids.tolist())
    assert len(set(first_epoch + second_epoch)) == 40
    assert are_batches_equal(last_batch, namespace["replay"].get(last_batch.ids))


def test_standalone_package_matches_project_version_and_build_system():
    project, standalone = (
        tomllib.loads((directory / "pyproject.toml").read_text(encoding="utf-8")) for directory in (ROOT, ROOT / "csrc")
    )
    assert standalone["project"]["version"] == project["project"]["version"]
    assert standalone["build-system"] == project["build-system"]
