"""PyTorch's conventions for learning rates, and the optimizer's state in checkpoints."""

from pathlib import Path

import pytest
import torch
from fake_cuda import install_fake_cuda
from helpers import (
    cartpole_ddqn,
    double_dqn_atari,
    flatten_weights,
    get_test_id,
    load_run,
    load_tensors,
    maddpg_per,
    make_args,
    rainbow_atari,
    raises_run_error,
    read_scalars,
    train,
)

pytestmark = pytest.mark.usefixtures("small_networks")
SHORT = {"learning_starts": 20, "total_timesteps": 64, "log_frequency": 4, "train_frequency": 4}
FLAGS = {
    double_dqn_atari: SHORT,
    rainbow_atari: SHORT,
    cartpole_ddqn: SHORT | {"end_lr_fraction": 1},
    maddpg_per: SHORT,
}


def call_after(monkeypatch, owner, method_name, function):
    method = getattr(owner, method_name)

    def call_both(agent, *args):
        method(agent, *args)
        function(agent)

    monkeypatch.setattr(owner, method_name, call_both)


def read_learning_rate(step):
    return dict(read_scalars("run")["charts/learning_rate"])[step]


@pytest.mark.parametrize("script", FLAGS, ids=get_test_id)
def test_rate_of_parameter_group_is_used(script, monkeypatch):
    def replace_optimizer(agent):
        agent.optimizer = torch.optim.Adam([{"params": agent.q_network.parameters(), "lr": 3e-4}])
        getattr(agent, "capture_graphs", bool)()

    call_after(monkeypatch, script.Agent, "__init__", replace_optimizer)
    changes = FLAGS[script] | {"total_timesteps": 26, "precision": "fp32"}
    changes = {name: value for name, value in changes.items() if hasattr(script.Args, name)}
    initial_weights = flatten_weights(script.Agent(make_args(script, **changes)).q_network)
    train(script, **changes)
    change = flatten_weights(load_run(script, **changes)[0].q_network) - initial_weights
    assert change.abs().max() == pytest.approx(3e-4, rel=0.01)  # one step of Adam
    assert read_learning_rate(24) == pytest.approx(3e-4)


@pytest.mark.parametrize(
    ("script", "is_captured"),
    [*((script, False) for script in FLAGS), (double_dqn_atari, True)],
    ids=get_test_id,
)
def test_scheduler_and_changed_options_resume(script, is_captured, monkeypatch):
    def add_scheduler(agent):
        agent.scheduler = torch.optim.lr_scheduler.StepLR(agent.optimizer, 4, gamma=0.5)

    def change_options(agent):
        agent.scheduler.step()
        if agent.step == 24:
            agent.optimizer.param_groups[0].update(lr=0.008, weight_decay=0.25)

    call_after(monkeypatch, script.Agent, "__init__", add_scheduler)
    call_after(monkeypatch, script.Agent, "update_network", change_options)
    changes = FLAGS[script]
    if is_captured:
        install_fake_cuda(monkeypatch, script)
        changes = changes | {"compile": True}

    for step_count in 40, 64:
        train(script, **changes | {"total_timesteps": step_count})
    assert [read_learning_rate(step) for step in (28, 44, 60)] == pytest.approx([0.008, 0.004, 0.002])
    assert load_tensors("run", "checkpoint.pt")["optimizer.param_groups"][0]["weight_decay"] == 0.25


def test_assigned_rate_reaches_captured_update(monkeypatch):
    weights = {}

    def freeze_after_capture(agent):
        weights[agent.step] = flatten_weights(agent.q_network)
        if agent.step == 40:
            agent.optimizer.param_groups[0]["lr"] = 0

    call_after(monkeypatch, double_dqn_atari.Agent, "update_network", freeze_after_capture)
    install_fake_cuda(monkeypatch, double_dqn_atari)
    train(double_dqn_atari, compile=True, **SHORT)
    assert not torch.equal(weights[36], weights[40]) and torch.equal(weights[40], weights[64])


def test_cartpole_decay_combines_with_assigned_rate(monkeypatch):
    def halve_rate_once(agent):
        if agent.step == 24:
            agent.optimizer.param_groups[0]["lr"] /= 2

    call_after(monkeypatch, cartpole_ddqn.Agent, "update_network", halve_rate_once)
    train(cartpole_ddqn, learning_rate=0.064, end_lr_fraction=0, **SHORT)
    assert [read_learning_rate(step) for step in (24, 48, 64)] == pytest.approx([0.02, 0.008, 0])


@pytest.mark.parametrize("script", FLAGS, ids=get_test_id)
def test_infinite_moment_keeps_last_checkpoint(script, monkeypatch):
    def overflow_moment(agent):
        if agent.step == 60:
            next(iter(agent.optimizer.state.values()))["exp_avg_sq"].fill_(torch.inf)

    call_after(monkeypatch, script.Agent, "update_network", overflow_moment)
    with raises_run_error("the optimizer's state are not finite at step 64"):
        train(script, checkpoint_frequency=40, **FLAGS[script])
    assert load_tensors("run", "checkpoint.pt")["step"] == 40


def test_large_learning_rate_is_an_error():
    with raises_run_error("not finite"):
        train(cartpole_ddqn, learning_rate=1e6, hidden_sizes=(64, 64))
    assert not list(Path("run").glob("*.pt"))
