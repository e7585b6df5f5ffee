"""Whole runs of the ViZDoom agents."""

import math
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from fake_cuda import install_fake_cuda
from helpers import (
    DOOM,
    ROOT,
    add_update_count_and_nan_metric,
    get_test_id,
    import_patched_script,
    load_run,
    load_tensors,
    posix_only,
    read_config,
    read_evaluation,
    read_scalars,
    train,
)
from pydantic import ValidationError

from dqn_extras import ddqn_vizdoom as ddqn
from dqn_extras import macro_ddqn_vizdoom as macro
from dqn_replay import ReplayBuffer

pytestmark = posix_only
SHORT = {"learning_starts": 8, "total_timesteps": 24, "log_frequency": 4, "num_envs": 1, "batch_size": 2}
SHORT |= {"eval_max_steps": 8}
SMALL = SHORT | {"network": "inception"}  # it has the fewest weights to checkpoint


class StubGame:
    """Replaces a game process: blank frames, a reward of 1 per step, and no end."""

    game = SimpleNamespace(get_episode_timeout=lambda: 0, set_episode_timeout=lambda tics: None)

    def reset(self, seed):
        return {"screen": np.zeros((120, 160, 1), np.uint8)}, {}

    def step(self, action):
        return self.reset(0)[0], 1.0, False, False, {}


@pytest.fixture(autouse=True)
def assert_game_processes_closed():
    children = psutil.Process().children()
    yield
    assert psutil.Process().children() == children


@pytest.fixture
def stub_games(monkeypatch):
    """The stubs that the agents have started."""
    games = []

    def start_stub_game(env_id):
        games.append(StubGame())
        return nullcontext(games[-1])

    for script in DOOM:
        monkeypatch.setattr(script, "check_scenario", lambda env_id: 4)
        monkeypatch.setattr(script, "start_game_process", start_stub_game)
    return games


@pytest.mark.parametrize(
    ("changes", "feature_count"),
    [
        ({"network": "inception", "exploration": "softmax", "double": False, "gamma": 0.1}, 3360),
        ({"network": "dueling", "prioritized_replay": True, "env_id": "VizdoomMyWayHome-v1", "gamma": 0.1}, 256),
    ],
)
def test_eval_only_repeats_final_evaluation(changes, feature_count):
    trained = train(ddqn, eval_frequency=12, eval_epsilon=0.5, **SHORT, **changes)
    assert load_tensors(trained)["actions.weight"].shape[1] == feature_count
    loaded = {"run_dir": "evaluated", "load_model": "run/model.pt", "eval_only": True}
    evaluated = train(ddqn, eval_epsilon=0.5, **loaded, **SHORT, **changes)
    assert "predicted_value" in read_evaluation(trained)
    assert read_evaluation(evaluated) == read_evaluation(trained) | {"step": 0}


def test_shipped_agent_solves_basic():
    changes = {"load_model": str(ROOT / "agents/doom_basic.pt"), "eval_only": True, "eval_episodes": 30}
    result = read_evaluation(train(ddqn, **changes))
    assert result["mean_return"] > 70 and result["mean_decisions"] == result["mean_steps"] < 10


def test_macro_decisions_are_counted_per_sequence(monkeypatch):
    monkeypatch.setattr(macro, "predict_action_sequences", lambda *_: [[(0, 0.0)] * 4])
    result = read_evaluation(train(macro, total_timesteps=1, num_envs=1, eval_episodes=2))
    assert (result["returns"], result["mean_steps"], result["mean_decisions"]) == ([-300, -300], 75, 19)


def test_env_exception_saves_and_run_dir_alone_resumes(monkeypatch):
    step = ddqn.DoomEnv.step

    def fail_at_step_14(env, action):
        if len(env.actions) == 13:
            raise BrokenPipeError("the game crashed")
        step(env, 0)

    monkeypatch.setattr(ddqn.DoomEnv, "step", fail_at_step_14)
    with pytest.raises(BrokenPipeError, match="the game crashed"):
        train(ddqn, **SMALL)
    assert load_tensors("run", "checkpoint.pt")["step"] == 14
    monkeypatch.setattr(sys, "argv", ["", "--run-dir", "run"])
    runpy.run_path(ddqn.__file__, run_name="__main__")
    assert read_evaluation("run")["step"] == 24 and load_tensors("run", "checkpoint.pt")["optimizer"][0]["step"] == 4


def test_added_attribute_is_checkpointed_and_nan_metric_logged(monkeypatch, stub_games):
    add_update_count_and_nan_metric(monkeypatch, ddqn)
    assert [math.isnan(value) for _, value in read_scalars(train(ddqn, **SMALL))["diagnostic"]] == [True] * 3
    agent, _ = load_run(ddqn, **SMALL)
    assert (agent.update_count.tolist(), agent.metrics) == ([4], {})


@pytest.mark.parametrize(("script", "changes"), [(ddqn, SMALL), (macro, SHORT)], ids=["ddqn", "macro"])
def test_warm_up_uses_loaded_policy(script, changes, stub_games):
    network = script.QNetwork(script.Args(**changes), 4)
    network.actions.bias.data[2] = 100
    torch.save(network.state_dict(), "model.pt")
    train(script, load_model="model.pt", start_e=0, end_e=0, **changes | {"total_timesteps": 8, "n_step": 1})
    replay = ReplayBuffer.load("run/checkpoint-8.replay")
    assert replay.get(replay.ids()).actions.tolist() == [2] * 8


@pytest.mark.parametrize(
    ("script", "changes"), [(ddqn, {"batch_size": 10**9}), (macro, {"batch_size": 10**5, "n_step": 10**5})]
)
def test_oversized_batch_is_rejected_before_training(script, changes):
    with pytest.raises(ValidationError, match="batch_size"):
        train(script, **changes)
    assert not list(Path().iterdir())


def test_wandb_writes_outside_synced_directory(monkeypatch, stub_games):
    calls = []
    wandb = SimpleNamespace(init=lambda **options: calls.append(options) or nullcontext())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    train(ddqn, track=True, **SMALL | {"total_timesteps": 1})
    assert [(call["id"], call["sync_tensorboard"], call.get("dir")) for call in calls] == [
        (read_config()["wandb_id"], True, None)
    ]


@pytest.mark.parametrize("script", DOOM, ids=get_test_id)
def test_thread_count_honors_cpu_quota(script, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 48)
    monkeypatch.setattr(script.joblib, "cpu_count", lambda: 2)
    assert import_patched_script(script).THREAD_COUNT == 2


def test_iteration_waits_once(monkeypatch, stub_games):
    cuda = install_fake_cuda(monkeypatch, ddqn)
    train(ddqn, compile=True, prioritized_replay=True, **SMALL | {"num_envs": 8, "total_timesteps": 48, "n_step": 1})
    assert cuda.waits == [2] * 5
    assert [graph.replay_count for graph in cuda.graphs] == [10 - 3, 5 - 3, 8 - 3]  # updates, acting, evaluation


def test_macro_updates_overlap_env_steps(monkeypatch, stub_games):
    cuda, queued_updates, step = install_fake_cuda(monkeypatch, macro), [], StubGame.step

    def record_queued_updates(game, action):
        if game is stub_games[0]:
            queued_updates.append(cuda.queued_updates)
        return step(game, action)

    monkeypatch.setattr(StubGame, "step", record_queued_updates)
    train(macro, prioritized_replay=True, **SHORT | {"num_envs": 4, "total_timesteps": 20, "n_step": 2})
    assert queued_updates[:2] == [0, 0] and min(queued_updates[2:]) >= 1 and sum(cuda.waits) == 3
