"""What torch.compile sees on a GPU, traced on the CPU."""

import random

import pytest
import torch
from fake_cuda import Device, allow_capturable_optimizers
from helpers import (
    RECIPES,
    apply_recipe,
    ddqn_vizdoom,
    double_dqn_atari,
    dqn_atari,
    dueling_ddqn_per_atari,
    get_test_id,
    macro_ddqn_vizdoom,
    make_args,
    make_random_replay,
    rainbow_atari,
)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def compute_gradients(script, args, backend, monkeypatch):
    """Of the last of three updates, with a target update between them. Only the first may compile."""
    if backend:
        compiled = torch.compile(script.compute_td_loss, backend=backend, fullgraph=True, dynamic=False)
        monkeypatch.setattr(script, "compute_td_loss", compiled)
    agent = script.Agent(args)
    replay = make_random_replay(script, args, agent.num_actions)

    for index in range(3):
        agent.step = args.learning_starts + 20_000 * index
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            agent.update_network(replay)
        agent.update_target_network()
    return torch.cat([weight.grad.flatten() for weight in agent.q_network.parameters() if weight.grad is not None])


def assert_compiles_to_eager_gradients(script, backend, monkeypatch, **changes):
    """A graph break is an error. Neither backend generates code, and "aot_eager" also traces the backward pass."""
    args = make_args(script, precision="fp32", batch_size=2, learning_rate=1e-8, **changes)
    eager = compute_gradients(script, args, None, monkeypatch)
    compiled = compute_gradients(script, args, backend, monkeypatch)
    assert (compiled - eager).norm() < 1e-4 * eager.norm()


@pytest.mark.parametrize(
    ("script", "backend", "changes"),
    [
        *((script, "aot_eager", {}) for script in [double_dqn_atari, dueling_ddqn_per_atari]),
        (macro_ddqn_vizdoom, "aot_eager", {"n_step": 2}),
        (rainbow_atari, "aot_eager", {"motion": True, "random_shift": 2}),
        (dqn_atari, "eager", {}),
        (ddqn_vizdoom, "eager", {"network": "inception"}),
    ],
    ids=get_test_id,
)
@pytest.mark.usefixtures("fake_games")
def test_loss_compiles(script, backend, changes, monkeypatch):
    assert_compiles_to_eager_gradients(script, backend, monkeypatch, **changes)


@pytest.mark.parametrize("title", RECIPES)
def test_recipe_compiles(title, monkeypatch):
    assert_compiles_to_eager_gradients(apply_recipe(title, is_small=True), "eager", monkeypatch)


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_changed_learning_rate_does_not_recompile_optimizer(name, monkeypatch):
    allow_capturable_optimizers(monkeypatch)
    layer, device = torch.nn.Linear(1, 1, bias=False), Device("cpu")
    optimizer = double_dqn_atari.make_optimizer(layer, double_dqn_atari.Args(optimizer=name), device)
    step_optimizer = torch.compile(optimizer.step, backend="aot_eager")
    layer.weight.grad = torch.ones(1, 1)

    changes = []
    for index, rate in enumerate([1.0, 0.5, 0.25, 0.0]):
        weight = layer.weight.item()
        optimizer.param_groups[0]["lr"] = rate
        double_dqn_atari.move_learning_rates(optimizer, device)
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            step_optimizer()
        changes.append(weight - layer.weight.item())
    assert changes[2] > 0.2 and changes[3] == 0


@pytest.mark.parametrize("seed", range(40))
def test_patch_conv_matches_conv(seed, monkeypatch):
    """Most shapes are tiled by the stride, and so take the matrix product. The others must fall back."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    stride = rng.randint(1, 4)
    kernel = stride * rng.randint(1, 3)
    size = [kernel + stride * rng.randint(2, 5) for _ in range(2)]
    options = {"kernel_size": kernel, "stride": stride}
    fallbacks = [{"padding": 1}, {"groups": 2}, {"bias": False}, {"kernel_size": (kernel, kernel + 1)}]
    fallbacks += [{"stride": (stride, stride + 1)}, {"dilation": 2, "kernel_size": 2, "stride": 1}]
    if seed < len(fallbacks):
        options |= fallbacks[seed]
    elif seed < 12:
        size[0] += 1

    layer = double_dqn_atari.PatchConv2d(2 * rng.randint(1, 3), 2 * rng.randint(1, 3), **options).double()
    x = torch.randn(rng.randint(1, 3), layer.in_channels, *size, dtype=torch.float64, requires_grad=True)
    expected = layer(x)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    if seed >= 12:
        monkeypatch.delattr(torch.nn.functional, "conv2d")
    actual = layer(x)

    upstream = torch.randn_like(expected)
    results = [[y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)] for y in (actual, expected)]
    torch.testing.assert_close(*results)
