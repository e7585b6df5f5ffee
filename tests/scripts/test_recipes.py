"""The edits of docs/recipes.md, applied to the real script."""

import copy
import os
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from fake_cuda import install_fake_cuda
from helpers import (
    apply_recipe,
    are_weights_equal,
    double_dqn_atari,
    load_run,
    load_tensors,
    make_args,
    raises_run_error,
    read_scalars,
    train,
)

from dqn_replay import Batch, ReplayBuffer

pytestmark = pytest.mark.usefixtures("small_networks")
FLAGS = {"learning_starts": 40, "num_envs": 4, "log_frequency": 4, "eval_max_frames": 8, "precision": "fp32"}


def train_recipe(title, step_counts=(44, 60), **changes):
    """Train and resume on a fake GPU, eagerly and captured, which must agree exactly. Return the edited script."""
    script, changes = apply_recipe(title, is_small=True), FLAGS | changes
    with pytest.MonkeyPatch.context() as monkeypatch:
        cuda = install_fake_cuda(monkeypatch, script)
        for step_count in step_counts:
            eager = train(script, run_dir="eager", total_timesteps=step_count, **changes)
            captured = train(script, compile=True, total_timesteps=step_count, **changes)
    assert are_weights_equal(load_tensors(eager), load_tensors(captured))
    assert any(graph.replay_count for graph in cuda.graphs)
    return script


def run_next_update(script, **changes):
    """Return the loss of the resumed run's next update, its batch, and the networks from before it."""
    agent, replay = load_run(script, total_timesteps=200, **FLAGS | changes)
    online = copy.deepcopy(agent.q_network).requires_grad_(False)
    batch = Batch(*map(torch.from_numpy, replay.sample(4)))
    batch.returns.copy_(torch.tensor([0, 1, -1, 2]))
    metrics = agent.train_on_batch(script.compute_td_loss, agent.optimizer.step, *batch)
    return metrics["losses/td_loss"].item(), batch, online, agent.target_network


def compute_squared_error(batch, online, rewards, next_values):
    return (rewards + batch.discounts * next_values - online(batch.obs)[range(4), batch.actions]).square().mean().item()


def test_clipped_double_q_learning():
    loss, batch, online, target = run_next_update(train_recipe("Clipped Double Q-learning"))
    best, choices = online(batch.next_obs).max(1)
    values = best.minimum(target(batch.next_obs)[range(4), choices])
    assert loss == pytest.approx(compute_squared_error(batch, online, batch.returns, values), rel=1e-5)


def test_munchausen_targets():
    loss, batch, online, target = run_next_update(train_recipe("Munchausen targets"))
    policy, next_policy = ((target(obs) / 0.03).softmax(1) for obs in (batch.obs, batch.next_obs))
    rewards = batch.returns + 0.9 * (0.03 * policy[range(4), batch.actions].log()).clamp(-1, 0)
    values = (next_policy * (target(batch.next_obs) - 0.03 * next_policy.log())).sum(1)  # as the paper writes it
    assert loss == pytest.approx(compute_squared_error(batch, online, rewards, values), rel=1e-5)


def test_quantile_regression():
    loss, batch, online, target = run_next_update(train_recipe("Quantile regression"))
    assert load_tensors("run")["network.9.bias"].shape == (4 * 200,)
    next_quantiles = target.compute_quantiles(batch.next_obs)[range(4), online(batch.next_obs).argmax(1)]
    targets = (batch.returns[:, None] + batch.discounts[:, None] * next_quantiles).numpy()
    expected = 0
    for index, quantile in enumerate(online.compute_quantiles(batch.obs)[range(4), batch.actions].T.numpy()):
        error, level = targets - quantile[:, None], (index + 0.5) / 200
        huber = np.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5)
        expected += np.mean(np.where(error < 0, 1 - level, level) * huber)
    assert loss == pytest.approx(expected, rel=1e-4)


def test_random_shifts():
    script = train_recipe("Random shifts")
    plain = train(double_dqn_atari, run_dir="plain", total_timesteps=48, **FLAGS)
    assert read_scalars("run")["losses/td_loss"][0] != read_scalars(plain)["losses/td_loss"][0]
    stacks = torch.zeros(1000, 1, 84, 84, dtype=torch.uint8)
    stacks[..., 40, 20] = 1
    positions = {tuple(position) for position in script.shift_randomly(stacks).nonzero()[:, 2:].tolist()}
    assert positions == {(row, column) for row in range(36, 45) for column in range(16, 25)}


def test_learning_rate_schedule():
    train_recipe("A learning-rate schedule", half_life=20)
    assert load_tensors("run", "checkpoint.pt")["optimizer.param_groups"][0]["lr"] == pytest.approx(1e-4 / 8)


def test_periodic_resets():
    train_recipe("Periodic resets", (72, 104), reset_frequency=28)  # at steps 56 and 84
    state = load_tensors("run", "checkpoint.pt")
    assert [state["optimizer"][index]["step"] for index in range(10)] == [16] * 6 + [5] * 4
    biases = (state[network]["network.9.bias"] for network in ("q_network", "target_network"))
    assert torch.sub(*biases).abs().max() < 6e-4  # five steps of Adam from the same new weights


def test_impala_encoder():
    script = train_recipe("An Impala encoder with LayerNorm", [56], batch_size=2)
    network = script.QNetwork(script.Args(), 4)
    assert sum(isinstance(layer, torch.nn.Conv2d) for layer in network.modules()) == 15
    network.load_state_dict(load_tensors("run"))
    obs = torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert network.network[:7](obs / 255).var(1).tolist() == pytest.approx([1, 1], rel=0.05)
    agent = script.Agent(make_args(script, precision="bf16"))
    agent.target_network.load_state_dict(network.state_dict())
    torch.testing.assert_close(agent.target_network(obs), network(obs), atol=0.05, rtol=0)


def test_spr_with_annealed_returns(monkeypatch):
    changes = {"n_step": 10, "gamma": 0.997}
    script = train_recipe("SPR with annealed returns", batch_size=2, **changes)
    losses = [value for _, value in read_scalars("run")["losses/spr_loss"]]
    assert losses[-1] < losses[0] <= 2 * 5
    agent, replay = load_run(script, total_timesteps=200, **FLAGS | changes)

    obs, actions = (torch.from_numpy(array) for array in replay.get_sequences(replay.ids()[:1], 5)[:2])
    latent = agent.q_network.network[:6](obs[:, 0] / 255)
    for action in actions[0, :2]:
        latent = agent.q_network.transition(
            torch.cat([latent, torch.eye(4)[action].view(1, 4, 1, 1).repeat(1, 1, 7, 7)], 1)
        )
    prediction = agent.q_network.predictor(agent.q_network.network[7](latent.flatten(1)))[0]
    target = agent.target_network.network[:8](obs[:, 2] / 255)[0]
    expected = 1 - prediction @ target / prediction.norm() / target.norm()
    torch.testing.assert_close(script.compute_spr_loss(agent, obs, actions, torch.arange(5)[None] == 1), expected)

    monkeypatch.setattr(script, "sample_batch", sample_batch := Mock(wraps=script.sample_batch))
    for agent.step, n_step, gamma in (40, 10, 0.97), (20_040, 5, 1 - (0.03 * 0.003) ** 0.5), (90_000, 3, 0.997):
        agent.update_network(replay)
        assert sample_batch.call_args.kwargs == {"n_step": n_step, "gamma": pytest.approx(gamma)}


def test_offline_cql():
    train(double_dqn_atari, run_dir="source", total_timesteps=200)
    changes = {"dataset": "source/checkpoint-200.replay", "num_envs": 1, "cql_weight": 0.5}
    script = train_recipe("Offline CQL", (2, 7), **changes)
    source, copied = (ReplayBuffer.load(path) for path in (changes["dataset"], "run/checkpoint-7.replay"))
    assert sorted(map(bytes, source.get(source.ids()).obs)) == sorted(map(bytes, copied.get(copied.ids()).obs))
    loss, batch, online, target = run_next_update(script, **changes)
    values = target(batch.next_obs)[range(4), online(batch.next_obs).argmax(1)]
    penalty = torch.nn.functional.cross_entropy(online(batch.obs), batch.actions).item()
    assert loss == pytest.approx(compute_squared_error(batch, online, batch.returns, values) + 0.5 * penalty, rel=1e-5)


def test_offline_cql_keeps_all_data_or_stops():
    train(double_dqn_atari, run_dir="source", total_timesteps=200)
    script = apply_recipe("Offline CQL", is_small=True)
    changes = {"dataset": "source/checkpoint-200.replay", "num_envs": 1, "total_timesteps": 1}
    with raises_run_error(r"it needs a --buffer-size of \d+") as raised:
        train(script, **changes, buffer_size=100)

    frame_count = int(str(raised.value).split()[-1])
    directory = train(script, run_dir="exact", **changes, buffer_size=frame_count)
    assert len(ReplayBuffer.load(directory / "checkpoint-1.replay")) == len(ReplayBuffer.load(changes["dataset"]))


def test_offline_cql_rejects_other_game():
    train(double_dqn_atari, run_dir="source", total_timesteps=200)
    script = apply_recipe("Offline CQL", is_small=True)
    changes = {"dataset": "source/checkpoint-200.replay", "num_envs": 1, "env_id": "toy_envs:Counter-v0"}
    with raises_run_error("is from toy_envs:Drift-v0, but --env-id is toy_envs:Counter-v0"):
        train(script, **changes)

    os.remove("source/config.json")
    with raises_run_error("actions outside the 3 of toy_envs:Counter-v0"):
        train(script, **changes)
