"""CPU optimizations against plain float32 PyTorch: bf16, WideLinear and the thread count."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import double_dqn_atari, flatten_weights, get_test_id, import_patched_script, load_run, make_args, train
from helpers import dueling_ddqn_per_atari as dueling
from torch.nn.utils import clip_grad_norm_

from dqn_replay import Batch, ReplayBuffer

# The largest error allowed in the loss and in the change of the weights, each relative to the plain update's.
TOLERANCES = {"fp32": (1e-5, 1e-4), "bf16": (2e-2, 0.2)}


def compute_reference_update(script, agent, batch):
    """The loss and new weights of a float32, eager, unfused update on the CPU, from a copy of the agent's state."""
    args = agent.args
    online, target = (script.QNetwork(args, agent.num_actions) for _ in range(2))
    online.load_state_dict(agent.q_network.state_dict())
    target.load_state_dict(agent.target_network.state_dict())
    optimizer = torch.optim.Adam(online.parameters(), args.learning_rate, eps=args.adam_eps, foreach=False)
    state = {i: {k: v.cpu().clone() for k, v in s.items()} for i, s in agent.optimizer.state_dict()["state"].items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    loss = script.compute_td_loss(
        SimpleNamespace(q_network=online, target_network=target, args=args), Batch(*map(torch.from_numpy, batch))
    )[0]
    loss.backward()
    clip_grad_norm_(online.parameters(), args.max_grad_norm or np.inf)
    optimizer.step()
    return loss.item(), flatten_weights(online)


@pytest.mark.parametrize(
    ("script", "precision"),
    [(double_dqn_atari, "fp32"), (double_dqn_atari, "bf16"), (dueling, "bf16")],
    ids=get_test_id,
)
def test_update_matches_reference(script, precision):
    changes = {"batch_size": 8, "total_timesteps": 104, "learning_starts": 100, "precision": precision}
    train(script, **changes)
    agent, replay = load_run(script, **changes | {"total_timesteps": 600})
    replay_copy = ReplayBuffer.load("run/checkpoint-104.replay")
    for index in range(2):
        if index == 1:
            agent.update_target_network()
        before = flatten_weights(agent.q_network)
        loss, weights = compute_reference_update(script, agent, replay_copy.sample(8, beta=1))
        agent.update_network(replay)
        loss_tolerance, step_tolerance = TOLERANCES[precision]
        assert agent.metrics["losses/td_loss"].item() == pytest.approx(loss, rel=loss_tolerance)
        assert (flatten_weights(agent.q_network) - weights).norm() < step_tolerance * (weights - before).norm()


@pytest.mark.parametrize(
    ("shape", "convolutions"), [((32, 3136), 1), ((9, 3136), 1), ((1, 3136), 0), ((9, 2, 3136), 0)]
)
def test_wide_linear_matches_linear(shape, convolutions, monkeypatch):
    torch.manual_seed(0)
    conv2d = Mock(wraps=F.conv2d)
    monkeypatch.setattr(F, "conv2d", conv2d)
    layer, x = dueling.WideLinear(3136, 501), torch.randn(shape, requires_grad=True)
    upstream, inputs = torch.randn(*shape[:-1], 501), (x, layer.weight, layer.bias)
    wide, plain = ([y, *torch.autograd.grad(y, inputs, upstream)] for y in (layer(x), F.linear(*inputs)))
    torch.testing.assert_close(wide, plain, rtol=1e-4, atol=1e-4)
    assert conv2d.call_count == convolutions


def test_wide_linear_in_bf16_is_linear(monkeypatch):
    monkeypatch.delattr(F, "conv2d")
    layer, x = dueling.WideLinear(3136, 512).bfloat16(), torch.randn(8, 3136).bfloat16()
    assert torch.equal(layer(x), F.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize("script", [double_dqn_atari, dueling], ids=get_test_id)
@pytest.mark.parametrize(("tau", "dtype"), [(1, torch.bfloat16), (0.5, torch.float32)])
def test_target_stores_large_layer_in_bf16_unless_averaged(script, tau, dtype):
    agent = script.Agent(make_args(script, precision="bf16", tau=tau))
    assert max(agent.target_network.parameters(), key=torch.numel).dtype == dtype
    assert {weight.dtype for weight in agent.q_network.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("native", "precision", "dtype"),
    [(True, "auto", "bfloat16"), (False, "auto", "float32"), (True, "fp32", "float32"), (False, "bf16", "bfloat16")],
)
def test_auto_precision(native, precision, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    hardware = double_dqn_atari.configure_device(double_dqn_atari.Args(cuda=False, precision=precision))
    assert hardware == (torch.device("cpu"), getattr(torch, dtype))


@pytest.mark.parametrize(
    ("is_fixed", "device", "expected"), [(False, "cpu", [6, 3, 1, 6]), (True, "cpu", [6]), (False, "cuda", [6, 1])]
)
def test_thread_count_follows_free_cores(is_fixed, device, expected, monkeypatch):
    """On 8 of a machine's 9 cores, with 6 threads at most. This process itself uses 2 cores."""
    script, now, thread_counts = double_dqn_atari, SimpleNamespace(seconds=0, busy=0), [6]
    clocks = SimpleNamespace(monotonic=lambda: now.seconds, process_time=lambda: 2 * now.seconds)
    monkeypatch.setattr(script, "time", clocks)
    monkeypatch.setattr(script, "THREAD_COUNT", 6)
    monkeypatch.setattr(script.psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=now.busy / 8, system=0)] * 9)
    monkeypatch.setattr(script.os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    if not is_fixed:
        monkeypatch.delenv("OMP_NUM_THREADS")
    limiter = script.ThreadLimiter(torch.device(device))
    for other_cores in 8, 0, 2.4, 5, 8, 0:  # the first period is before the run
        now.seconds += 2
        now.busy += 2 * (2 + other_cores)
        limiter.update()
        limiter.update()
    assert thread_counts == expected


@pytest.mark.parametrize(("episode_count", "expected"), [(1, {6}), (3, {4, 6}), (5, {3, 6})])
@pytest.mark.usefixtures("small_networks")
def test_evaluation_reserves_cores_for_emulators(episode_count, expected, monkeypatch):
    thread_counts = [6]
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.setattr(double_dqn_atari, "THREAD_COUNT", 6)
    monkeypatch.setattr(double_dqn_atari.os, "sched_getaffinity", lambda _: range(999), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS")
    train(double_dqn_atari, total_timesteps=2, eval_episodes=episode_count, eval_max_frames=40)
    assert (set(thread_counts), thread_counts[-1]) == (expected, 6)


def test_thread_count_honors_cpu_quota(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 48)
    monkeypatch.setattr(double_dqn_atari.joblib, "cpu_count", lambda: 2)
    assert import_patched_script(double_dqn_atari).THREAD_COUNT == 2
