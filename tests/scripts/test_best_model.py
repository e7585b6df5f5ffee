"""Which evaluations compete for best_model.pt."""

import copy
import json
from pathlib import Path

import pytest
from helpers import (
    are_weights_equal,
    cartpole_ddqn,
    load_tensors,
    raises_run_error,
    read_config,
    read_evaluations,
    train,
)


@pytest.fixture
def train_with_returns(monkeypatch):
    """Return a function that trains with given mean returns, and returns the step whose weights are the best model."""
    weights, remaining_returns, summarize_episodes = {}, [], cartpole_ddqn.summarize_episodes

    def summarize_given_return(agent, _, *rest):
        weights[agent.step] = copy.deepcopy(agent.q_network.state_dict())
        return summarize_episodes(agent, [remaining_returns.pop(0)], *rest)

    def train_with_returns(mean_returns, **changes):
        remaining_returns.extend(mean_returns)
        train(cartpole_ddqn, learning_starts=10, eval_frequency=20, **changes)
        assert not remaining_returns

        (step,) = (step for step in weights if are_weights_equal(weights[step], load_tensors("run", "best_model.pt")))
        assert read_config()["best_evaluation"]["step"] == step
        return step

    monkeypatch.setattr(cartpole_ddqn, "summarize_episodes", summarize_given_return)
    return train_with_returns


def test_best_model_holds_best_evaluation_across_extension(train_with_returns):
    assert train_with_returns([1.0, 9.0], total_timesteps=40) == 40
    assert train_with_returns([3.0, 5.0, 2.0], total_timesteps=100) == 40
    assert train_with_returns([10.0], total_timesteps=120) == 120


@pytest.mark.parametrize("changes", [{}, {"eval_max_steps": 50}, {"eval_episodes": 1}])
def test_repeated_evaluation_does_not_compete(changes, train_with_returns):
    train_with_returns([-90.0, -200.0], total_timesteps=40)
    assert train_with_returns([-50.0], total_timesteps=40, **changes) == 20
    assert train_with_returns([-80.0], total_timesteps=60) == 60


@pytest.mark.parametrize("changes", [{"eval_max_steps": 50}, {"eval_episodes": 1}, {"eval_epsilon": 0.5}])
def test_evaluation_with_other_flags_does_not_compete(changes, train_with_returns):
    train_with_returns([-90.0], total_timesteps=20)
    assert train_with_returns([-50.0], total_timesteps=40, **changes) == 20
    assert train_with_returns([-50.0], total_timesteps=60, **changes) == 20
    assert train_with_returns([-80.0], total_timesteps=80) == 80


def test_evaluation_of_earlier_release_is_kept(train_with_returns):
    train_with_returns([1.0], total_timesteps=20)
    Path("run/evaluations.jsonl").unlink()
    first = json.loads(Path("run/evaluation.json").read_text())
    train_with_returns([2.0], total_timesteps=40)
    assert read_evaluations("run")[0] == first and [report["step"] for report in read_evaluations("run")] == [20, 40]


def test_diverged_weights_never_become_best_model():
    with raises_run_error("not finite"):
        train(cartpole_ddqn, learning_rate=1e30, eval_frequency=250, log_frequency=1000)
    assert not Path("run/best_model.pt").exists()
