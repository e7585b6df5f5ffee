"""Targets, losses, networks and schedules against values derived by arithmetic."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    cartpole_ddqn,
    ddqn_vizdoom,
    double_dqn_atari,
    dqn_atari,
    get_test_id,
    make_args,
    rainbow_atari,
)
from helpers import dueling_ddqn_per_atari as dueling

from dqn_replay import Batch

# Two transitions, from states 0 and 1 to states 2 and 3. The second is terminal.
ONLINE = [[1.0, 2.0], [3.0, 4.0], [5.0, 0.0], [9.0, 9.0]]
TARGET = [[0.0, 0.0], [0.0, 0.0], [4.0, 10.0], [7.0, 7.0]]


def compute_tabular_loss(script, weights=(1.0, 1.0), **changes):
    online, target = (torch.tensor(table, requires_grad=True) for table in (ONLINE, TARGET))
    columns = [[0], [1]], [[2], [3]], [1, 0], [1.0, 2.5], [0.5, 0.0], weights, [0, 1]
    batch = Batch(*map(torch.tensor, columns))
    agent = SimpleNamespace(args=script.Args(**changes))
    agent.q_network, agent.target_network = (lambda obs: online[obs.ravel()]), (lambda obs: target[obs.ravel()])
    loss, *rest = script.compute_td_loss(agent, batch)
    loss.backward()
    assert target.grad is None
    return loss.item(), online.grad.tolist(), *(tensor.tolist() for tensor in rest)


@pytest.mark.parametrize(
    ("script", "changes"),
    [(dqn_atari, {}), (cartpole_ddqn, {"double": False}), (ddqn_vizdoom, {"double": False})],
    ids=get_test_id,
)
def test_dqn_target(script, changes):
    # Targets 1 + 0.5 * 10 = 6 and 2.5, against values 2 and 3.
    assert compute_tabular_loss(script, **changes)[:3] == ((16 + 0.25) / 2, [[0, -4], [0.5, 0], [0, 0], [0, 0]], [2, 3])
    assert compute_tabular_loss(script, loss="huber", **changes)[:2] == (
        (3.5 + 0.125) / 2,
        [[0, -0.5], [0.25, 0], [0, 0], [0, 0]],
    )


@pytest.mark.parametrize("script", [double_dqn_atari, dueling, cartpole_ddqn, ddqn_vizdoom], ids=get_test_id)
def test_double_dqn_target(script):
    # The online network picks action 0, so the targets are 1 + 0.5 * 4 = 3 and 2.5.
    assert compute_tabular_loss(script)[:3] == ((1 + 0.25) / 2, [[0, -1], [0.5, 0], [0, 0], [0, 0]], [2, 3])
    assert compute_tabular_loss(script, loss="huber")[0] == (0.5 + 0.125) / 2


@pytest.mark.parametrize("script", [dueling, ddqn_vizdoom], ids=get_test_id)
def test_importance_weights_scale_loss_not_priority(script):
    loss, gradient, _, td_errors = compute_tabular_loss(script, weights=(0.5, 0.0))
    assert (loss, gradient[:2], td_errors) == (0.5, [[0, -1], [0, 0]], [1, 0.5])  # the largest weight becomes 1


def make_random_frames(args, count):
    return torch.randint(256, (count, *args.obs_shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_dueling_centers_advantages_per_sample():
    network, obs = dueling.QNetwork(dueling.Args(), 3), make_random_frames(dueling.Args(), 8)
    assert torch.allclose(network(obs[:1]), network(obs)[:1], atol=1e-6)
    with torch.no_grad():
        network.value.weight.zero_(), network.value.bias.fill_(10)
        assert network(obs).mean(1).tolist() == pytest.approx([10] * 8)
        network.actions.weight.zero_(), network.actions.bias.copy_(torch.tensor([1, 2, 6]))
        assert network(obs).tolist() == [[8, 9, 13]] * 8


def test_dueling_rescales_convolution_gradient(monkeypatch):
    network, obs = dueling.QNetwork(dueling.Args(), 3), make_random_frames(dueling.Args(), 2)
    parameters = network.convolutions[0].weight, network.hidden.weight
    values = network(obs)
    convolution, hidden = torch.autograd.grad(values.sum(), parameters)
    with monkeypatch.context() as patch:
        patch.setattr(dueling.math, "sqrt", lambda _: 1)
        unscaled_values = network(obs)
        unscaled = torch.autograd.grad(unscaled_values.sum(), parameters)
    assert torch.equal(values, unscaled_values) and torch.equal(hidden, unscaled[1])
    assert torch.allclose(convolution, unscaled[0] * 0.70710678, atol=1e-7)


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({"dueling": False}, 77_984 + 3137 * 512 + 513 * 4),
        ({}, 77_984 + 2 * 3137 * 512 + 513 * 5),
        ({"network": "compact", "dueling": False}, 76_992 + 5185 * 512 + 512 * 4 + 1),
        ({"network": "compact"}, 76_992 + 2 * 5185 * 512 + 513 * 5),
    ],
)
def test_network_sizes(changes, count):
    network = dueling.QNetwork(args := dueling.Args(**changes), 4)
    assert sum(parameter.numel() for parameter in network.parameters()) == count
    assert network(make_random_frames(args, 2)).shape == (2, 4)


def test_nature_network_matches_cleanrl():
    network, obs = dqn_atari.QNetwork(dqn_atari.Args(), 4), make_random_frames(dqn_atari.Args(), 2)
    assert list(network.state_dict()) == [f"network.{i}.{part}" for i in (0, 2, 4, 7, 9) for part in ("weight", "bias")]
    assert torch.allclose(network(obs), network.network(obs / 255), atol=1e-6)


@pytest.mark.parametrize(
    "script", [double_dqn_atari, dueling, rainbow_atari, cartpole_ddqn, ddqn_vizdoom], ids=get_test_id
)
@pytest.mark.parametrize(("tau", "expected"), [(1, 5), (0.25, 2), (2**-12, 1 + 2**-10)])
@pytest.mark.usefixtures("small_networks", "fake_games")
def test_target_update(script, tau, expected):
    agent = script.Agent(make_args(script, tau=tau))
    for network, value in (agent.q_network, 5), (agent.target_network, 1):
        for parameter in network.parameters():
            parameter.data.fill_(value)
    agent.update_target_network()
    assert all((parameter == expected).all() for parameter in agent.target_network.parameters())


@pytest.mark.parametrize(
    ("changes", "step"),
    [({"adam_eps": 2}, 2 / (2 + 2)), ({"optimizer": "rmsprop"}, 2 / ((0.05 * 4 - 0.1**2) ** 0.5 + 0.1 / 32))],
)
def test_optimizer_first_step(changes, step):
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.zero_()
    optimizer = dqn_atari.make_optimizer(layer, dqn_atari.Args(learning_rate=0.1, **changes), torch.device("cpu"))
    (2 * layer.weight).sum().backward()
    optimizer.step()
    assert layer.weight.item() == pytest.approx(-0.1 * step, rel=1e-5)


def test_epsilon_greedy_is_per_env():
    actions = dqn_atari.sample_epsilon_greedy(np.tile([0, 0, 1, 0], (40_000, 1)), 0.2, np.random.default_rng(0))
    assert np.bincount(actions) / 40_000 == pytest.approx([0.05, 0.05, 0.85, 0.05], abs=0.005)


def test_continuous_action_bins():
    env, torques = cartpole_ddqn.make_env(cartpole_ddqn.Args(env_id="Pendulum-v1")), []
    env.reset(seed=0)
    for action in range(env.action_space.n):
        env.step(action)
        torques.append(env.unwrapped.last_u)
    assert torques == pytest.approx([(action - 5) / 2.5 for action in range(11)], abs=1e-6)
