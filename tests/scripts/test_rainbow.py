"""Rainbow's projection, loss, noise and shifts, against values derived by arithmetic."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fake_cuda import install_fake_cuda
from helpers import load_run, load_tensors, make_args, raises_run_error, read_evaluation, read_scalars, train

from dqn_extras import rainbow_atari as rainbow
from dqn_replay import Batch, ReplayBuffer

ATOMS = torch.tensor([-2.0, -1, 0, 1, 2])
PROBS = torch.tensor([[0.1, 0.2, 0.3, 0.15, 0.25]])
SMALL = {"learning_starts": 40, "total_timesteps": 72, "num_envs": 4}


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0, 1, [0.1, 0.2, 0.3, 0.15, 0.25]),  # each exactly on its own atom
        (1, 1, [0, 0.1, 0.2, 0.3, 0.4]),  # on the next, and the last beyond the support
        (-9, 0.5, [1, 0, 0, 0, 0]),
        (9, 0.5, [0, 0, 0, 0, 1]),
        (0.25, 0, [0, 0, 0.75, 0.25, 0]),  # terminal
        (-1, 0, [0, 1, 0, 0, 0]),
        (0, 0.5, [0, 0.1 + 0.1, 0.1 + 0.3 + 0.075, 0.075 + 0.25, 0]),
    ],
)
def test_projection(reward, discount, expected):
    projected = rainbow.project_distribution(PROBS, torch.tensor([reward]), torch.tensor([discount]), ATOMS)
    assert projected[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_truncated_return_has_own_discount():
    """Two rewards of a three-step window: the atoms go to 1 + 0.5 * -1 + 0.25 * atoms, from 0 to 1."""
    replay = ReplayBuffer(9, (1,), n_step=3, gamma=0.5, alpha=1)
    for reward in 0, 1, -1, 0:
        replay.add(np.zeros((1, 1), np.uint8), [0], [reward], [False], [reward == 0])
    replay.update_priorities([2], [0])
    batch = Batch(*map(torch.from_numpy, replay.sample(1)))
    upper = 0.2 * 0.25 + 0.3 * 0.5 + 0.15 * 0.75 + 0.25
    assert rainbow.project_distribution(PROBS, batch.returns, batch.discounts, ATOMS)[0].tolist() == pytest.approx(
        [0, 0, 1 - upper, upper, 0]
    )


class TabularNetwork:
    atoms = torch.tensor([0.0, 1.0])

    def __init__(self, *probs_by_state):
        self.probs = torch.tensor(probs_by_state)

    def compute_logits(self, obs):
        return self.probs[obs].log()

    def __call__(self, obs):
        return self.probs[obs] @ self.atoms


@pytest.mark.parametrize(("double", "upper"), [(True, 0.1), (False, 0.3)])
def test_loss_and_priority(double, upper):
    """From state 0 to state 1, where the online network prefers action 0 and the target network action 1."""
    online = TabularNetwork([[0.25, 0.75], [0.1, 0.9]], [[0.3, 0.7], [0.5, 0.5]])
    target = TabularNetwork([[0.5, 0.5], [0.5, 0.5]], [[0.8, 0.2], [0.4, 0.6]])
    batch = Batch(*map(torch.tensor, ([0, 0], [1, 1], [0, 0], [0.0, 0], [0.5, 0.5], [0.25, 0.5], [0, 1])))
    agent = SimpleNamespace(q_network=online, target_network=target, args=rainbow.Args(double=double))
    loss, value, priority = rainbow.compute_td_loss(agent, batch)
    cross_entropy = -(1 - upper) * math.log(0.25) - upper * math.log(0.75)
    assert [loss.item(), value[0], priority[0]] == pytest.approx([cross_entropy * (0.5 + 1) / 2, 0.75, cross_entropy])


def test_both_observations_are_shifted(monkeypatch):
    monkeypatch.setattr(rainbow, "shift_randomly", lambda states, pixels: states + pixels)
    network = TabularNetwork([[0.5, 0.5]], [[0.5, 0.5]], [[0.25, 0.75]], [[0.0, 1.0]])
    batch = Batch(*map(torch.tensor, ([0], [1], [0], [0.0], [1.0], [1.0], [0])))
    agent = SimpleNamespace(q_network=network, target_network=network, args=rainbow.Args(random_shift=2))
    assert rainbow.compute_td_loss(agent, batch)[0].item() == pytest.approx(-math.log(0.75))


def test_streams_are_combined_for_each_atom():
    network = rainbow.QNetwork(rainbow.Args(network="small", noisy_std=0, n_atoms=2, v_min=-1, v_max=3), 2)
    for layer, bias in (network.value, [0, math.log(3)]), (network.actions, [5, 7, 5, 7 - 2 * math.log(3)]):
        layer.load_state_dict({"weight": torch.zeros_like(layer.weight), "bias": torch.tensor(bias)})
    values = network(torch.zeros(1, 4, 42, 42, dtype=torch.uint8))
    assert values[0].tolist() == pytest.approx([-0.1 + 3 * 0.9, -0.5 + 3 * 0.5])


def test_small_network_normalizes_hidden_layer():
    network = rainbow.QNetwork(rainbow.Args(network="small", noisy_std=0), 4)
    obs = torch.randint(256, (2, 4, 42, 42), dtype=torch.uint8)
    logits = network.compute_logits(obs)
    network.hidden.bias.data += 5
    torch.testing.assert_close(network.compute_logits(obs), logits, atol=1e-3, rtol=0)


def test_target_network_has_noise():
    network = rainbow.Agent(make_args(rainbow)).target_network
    first, second = network(torch.zeros(2, 4, 42, 42, dtype=torch.uint8))
    assert (first != second).all()


def test_noise_is_factorized():
    layer, x = rainbow.NoisyLinear(3, 2, std=0.5), torch.tensor([[1.0, -2, 3]])
    assert layer.weight_scale.unique().item() == pytest.approx(0.5 / math.sqrt(3))
    torch.manual_seed(0)
    output = layer(x)
    torch.manual_seed(0)
    noise = torch.randn(5)
    inputs, outputs = (noise.sign() * noise.abs().sqrt()).split([3, 2])
    weight = layer.weight + layer.weight_scale * outputs.outer(inputs)
    torch.testing.assert_close(output, x @ weight.T + layer.bias + layer.bias_scale * outputs)


def test_noise_is_resampled_per_replay_and_env(monkeypatch):
    cuda = install_fake_cuda(monkeypatch, rainbow)
    agent = rainbow.Agent(make_args(rainbow, compile=True, **SMALL))
    obs = torch.zeros(2, 4, 42, 42, dtype=torch.uint8)
    values = {value for _ in range(8) for value in agent.acting_graph(obs)[:, 0].tolist()}
    assert (len(values), cuda.graphs[1].replay_count, agent.get_epsilon()) == (16, 5, 0)


def test_evaluation_has_no_noise():
    changes = SMALL | {"gamma": 0.1, "eval_epsilon": 0}
    trained = train(rainbow, **changes)
    silent = {name: weight * (not name.endswith("_scale")) for name, weight in load_tensors(trained).items()}
    torch.save(silent, "silent.pt")
    evaluated = train(rainbow, run_dir="evaluated", load_model="silent.pt", eval_only=True, **changes)
    assert read_evaluation(evaluated)["predicted_value"] == read_evaluation(trained)["predicted_value"]


def test_noise_resumes(monkeypatch):
    obs, next_values = torch.zeros(1, 4, 42, 42, dtype=torch.uint8), []
    monkeypatch.setattr(rainbow, "evaluate_policy", lambda agent, *_, **__: next_values.append(agent.acting_graph(obs)))
    train(rainbow, **SMALL)
    agent, _ = load_run(rainbow, **SMALL)
    assert torch.equal(agent.acting_graph(obs), next_values[0]) and not torch.equal(
        agent.acting_graph(obs), next_values[0]
    )


def test_shift_is_crop_of_padded_stack():
    stack = torch.randint(256, (1, 4, 9, 7), dtype=torch.uint8)
    padded = np.pad(stack[0].numpy(), [(0, 0), (2, 2), (2, 2)], "edge")
    crops = {padded[:, y : y + 9, x : x + 7].tobytes() for y in range(5) for x in range(5)}
    torch.manual_seed(0)
    assert {shifted.numpy().tobytes() for shifted in rainbow.shift_randomly(stack.repeat(400, 1, 1, 1), 2)} == crops


@pytest.mark.parametrize(
    ("network", "convolutions", "features", "width"),
    [("nature", 77_984, 3136, 512), ("data-efficient", 54_496, 576, 256)],
)
def test_network_sizes(network, convolutions, features, width):
    network = rainbow.QNetwork(rainbow.Args(network=network), 4)
    dense = 2 * width * (features + 1) + 51 * (4 + 1) * (width + 1)
    assert sum(weight.numel() for weight in network.parameters()) == convolutions + 2 * dense
    assert network(torch.zeros(3, 4, 84, 84, dtype=torch.uint8)).shape == (3, 4)


def test_epsilon_and_learning_rate_schedules():
    changes = {"noisy_std": 0, "exploration_fraction": 1, "end_e": 0, "learning_rate": 8e-4, "end_lr_fraction": 0.5}
    changes |= {"learning_starts": 8, "total_timesteps": 64, "log_frequency": 16}
    logged = read_scalars(train(rainbow, **SMALL | changes))
    assert [value for _, value in logged["charts/epsilon"]] == [0.75, 0.5, 0.25]
    assert [value for _, value in logged["charts/learning_rate"]] == pytest.approx([7e-4, 6e-4, 5e-4])

    with raises_run_error("has decayed its learning rate to 0"):
        for step_count in 2, 4:
            train(rainbow, run_dir="zero", **SMALL | {"end_lr_fraction": 0, "total_timesteps": step_count})


def test_atari_100k_update_is_capturable(monkeypatch):
    install_fake_cuda(monkeypatch, rainbow)
    changes = SMALL | {"noisy_std": 0, "random_shift": 1, "motion": True, "double": False}
    changes |= {"end_lr_fraction": 0, "weight_decay": 0.2}
    eager, captured = (load_tensors(train(rainbow, run_dir=str(on), compile=on, **changes)) for on in (False, True))
    torch.testing.assert_close(eager, captured, rtol=0, atol=0)


def test_motion_layer():
    layer, frames = rainbow.MotionConv2d(4, 1, 2, 2), torch.full((1, 4, 2, 2), 10.0)
    frames[0, :, 0, 0] = torch.tensor([10.0, 11, 14, 16])
    frames[0, 3, 1, 1] = 13  # so the patch's mean is 10 + 14 / 16
    outputs = []
    for channel in range(4):
        with torch.no_grad():
            layer.bias.fill_(0.5)
            layer.weight.zero_()[0, channel, 0, 0] = 1
        outputs.append(layer(frames).item() - 0.5)
    assert outputs == pytest.approx([6 * 1, 6 * 3, 6 * 2, 3 * (16 - 0.9 * 10.875)], abs=1e-4)


def test_motion_model_mismatch_is_rejected():
    train(rainbow, motion=True, **SMALL)
    with raises_run_error(r"Unexpected key.*mix"):
        train(rainbow, run_dir="plain", load_model="run/model.pt", eval_only=True, **SMALL)


def test_weight_decay():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, 8)
    optimizer = rainbow.make_optimizer(layer, rainbow.Args(learning_rate=0.5, weight_decay=0.25), torch.device("cpu"))
    layer.weight.grad = torch.zeros(1, 1)
    optimizer.step()
    assert layer.weight.item() == 7


def test_rmsprop_rejects_weight_decay():
    with raises_run_error("--weight-decay requires --optimizer adam"):
        train(rainbow, optimizer="rmsprop", weight_decay=0.1)


def test_model_with_other_support_is_rejected():
    train(rainbow, total_timesteps=2, v_max=20)
    with raises_run_error(r"its --v-min and --v-max are \[-10.0, 20.0\]"):
        train(rainbow, run_dir="next", load_model="run/model.pt")
