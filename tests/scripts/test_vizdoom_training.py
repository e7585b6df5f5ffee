"""Whole runs of the ViZDoom agents."""

import runpy
import sys
from pathlib import Path

import psutil
import pytest
import torch
from documents import ROOT
from fake_cuda import install_fake_cuda
from helpers import (
    load_tensors,
    posix_only,
    read_evaluation,
    train,
)
from pydantic import ValidationError
from toy_envs import FakeGame

from dqn_extras import ddqn_vizdoom as ddqn
from dqn_extras import macro_ddqn_vizdoom as macro
from dqn_replay import ReplayBuffer

pytestmark = posix_only
SHORT = {"learning_starts": 8, "total_timesteps": 24, "log_frequency": 4, "num_envs": 1, "batch_size": 2}
SHORT |= {"eval_max_steps": 8}
SMALL = SHORT | {"network": "inception"}  # it has the fewest weights to checkpoint


@pytest.fixture(autouse=True)
def assert_game_processes_closed():
    children = psutil.Process().children()
    yield
    assert psutil.Process().children() == children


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


@pytest.mark.parametrize(("script", "changes"), [(ddqn, SMALL), (macro, SHORT)], ids=["ddqn", "macro"])
def test_warm_up_uses_loaded_policy(script, changes, fake_games):
    network = script.QNetwork(script.Args(**changes), 3)
    network.actions.bias.data[2] = 100
    torch.save(network.state_dict(), "model.pt")
    train(
        script,
        load_model="model.pt",
        start_e=0,
        end_e=0,
        **changes | {"total_timesteps": 8, "n_step": 1, "env_id": "toy_envs:Counter-v0"},
    )
    replay = ReplayBuffer.load("run/checkpoint-8.replay")
    assert replay.get(replay.ids()).actions.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("script", "changes"), [(ddqn, {"batch_size": 10**9}), (macro, {"batch_size": 10**5, "n_step": 10**5})]
)
def test_oversized_batch_is_rejected_before_training(script, changes):
    with pytest.raises(ValidationError, match="batch_size"):
        train(script, **changes)
    assert not list(Path().iterdir())


def test_iteration_waits_once(monkeypatch, fake_games):
    cuda = install_fake_cuda(monkeypatch, ddqn)
    changes = {"num_envs": 8, "total_timesteps": 48, "n_step": 1, "env_id": "toy_envs:DelayedReward-v0"}
    train(ddqn, compile=True, prioritized_replay=True, **SMALL | changes | {"eval_episodes": 4})
    assert cuda.waits == [2] * 5
    assert [graph.replay_count for graph in cuda.graphs] == [10 - 3, 5 - 3, 8 - 3]  # updates, acting, evaluation


def test_macro_updates_overlap_env_steps(monkeypatch, fake_games):
    cuda, queued_updates, step = install_fake_cuda(monkeypatch, macro), [], FakeGame.step

    def record_queued_updates(game, action):
        if game is fake_games[0]:
            queued_updates.append(cuda.queued_updates)
        return step(game, action)

    monkeypatch.setattr(FakeGame, "step", record_queued_updates)
    train(macro, prioritized_replay=True, **SHORT | {"num_envs": 4, "total_timesteps": 20, "n_step": 2})
    assert queued_updates[:2] == [0, 0] and min(queued_updates[2:]) >= 1 and sum(cuda.waits) == 3
