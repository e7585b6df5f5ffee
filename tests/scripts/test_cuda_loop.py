"""The CUDA loop: graph capture, prefetching and waits, on a fake GPU."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fake_cuda import Device, install_fake_cuda
from helpers import (
    SmallNetwork,
    are_weights_equal,
    double_dqn_atari,
    get_test_id,
    import_patched_script,
    load_tensors,
    macro_ddqn_vizdoom,
    make_args,
    rainbow_atari,
    read_evaluation,
    read_scalars,
    train,
)
from helpers import dueling_ddqn_per_atari as dueling

pytestmark = pytest.mark.usefixtures("small_networks", "fake_games")
FREQUENT = {"target_network_frequency": 20, "log_frequency": 4, "train_frequency": 8, "gradient_steps": 2}
FOUR_UPDATES_PER_ITERATION = {
    "learning_starts": 32,
    "total_timesteps": 96,
    "num_envs": 16,
    "n_step": 1,
    "compile": True,
}


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        (dueling, {"max_grad_norm": 0.1}),
        (rainbow_atari, {"max_grad_norm": 0.1}),
        (macro_ddqn_vizdoom, {"prioritized_replay": True, "n_step": 2, "batch_size": 2, "eval_max_steps": 2}),
    ],
    ids=get_test_id,
)
def test_captured_run_equals_eager_run(script, changes, monkeypatch):
    """The recipes' tests do this for double_dqn_atari.py."""
    cuda = install_fake_cuda(monkeypatch, script)
    changes = FREQUENT | changes
    step_counts = [48] if script is macro_ddqn_vizdoom else [48, 72]  # its network is large, and it resumes as they do
    for step_count in step_counts:
        eager = train(script, run_dir="eager", learning_starts=24, total_timesteps=step_count, **changes)
        captured = train(script, learning_starts=24, total_timesteps=step_count, compile=True, **changes)
    assert are_weights_equal(load_tensors(eager), load_tensors(captured))
    assert (eager / f"checkpoint-{step_count}.replay").read_bytes() == (
        captured / f"checkpoint-{step_count}.replay"
    ).read_bytes()
    assert all(
        read_scalars(eager)[tag] == read_scalars(captured)[tag] for tag in ("losses/td_loss", "losses/grad_norm")
    )
    assert [graph.replay_count for graph in cuda.graphs].count(6 - 3) == len(step_counts)


@pytest.mark.parametrize("script", [double_dqn_atari, dueling], ids=get_test_id)
def test_iteration_waits_once(script, monkeypatch):
    cuda = install_fake_cuda(monkeypatch, script)
    waits_before_acting, select_actions = [], script.Agent.select_actions

    def record_waits(agent, obs):
        waits_before_acting.append(len(cuda.waits))
        return select_actions(agent, obs)

    monkeypatch.setattr(script.Agent, "select_actions", record_waits)
    logged = read_scalars(train(script, log_frequency=4, **FOUR_UPDATES_PER_ITERATION))
    assert cuda.waits == [4] * 4 and waits_before_acting == [0, 0, 0, 0, 1, 2]
    assert [step for step, _ in logged["losses/td_loss"]] == [48, 64, 80]


def test_fake_cuda_detects_stall(monkeypatch):
    script = import_patched_script(
        double_dqn_atari,
        ("        envs.recv()\n", "        envs.recv()\n        float(agent.metrics.get('losses/td_loss', 0))\n"),
    )
    script.QNetwork = SmallNetwork
    cuda = install_fake_cuda(monkeypatch, script)
    monkeypatch.setattr(script.Agent, "select_actions", lambda agent, obs: np.zeros(len(obs), int))
    train(script, **FOUR_UPDATES_PER_ITERATION)
    assert cuda.waits == [4] * 4


@pytest.mark.parametrize("prioritized", [False, True])
def test_prefetched_batches_are_unbiased(prioritized, monkeypatch):
    """A sample is stratified, so each contiguous quarter of it would come from one quarter of the replay buffer."""
    install_fake_cuda(monkeypatch, dueling)
    changes = {"prioritized_replay": prioritized, "prioritized_replay_alpha": 1, "network": "compact"}
    args = make_args(dueling, num_envs=16, batch_size=16, **changes)
    agent, replay = dueling.Agent(args), dueling.make_replay_buffer(args)
    for step in range(5):
        replay.add(np.zeros((16, 48, 48), np.uint8), [0] * 16, [step] * 16, [False] * 16, [step == 0] * 16)
    replay.update_priorities(replay.ids(), replay.get(replay.ids()).returns)  # the rewards, 1 to 4

    agent.metrics = {"losses/td_loss": torch.zeros(())}  # prefetching starts after the first update
    rewards = []
    for _ in range(4 * 50):
        agent.prefetch_batches(replay)
        batch = agent.batches.pop()
        assert (batch.returns == batch.ids // 16).all()
        rewards.append(batch.returns.tolist())
    mean_rewards = np.reshape(rewards, (50, 4, 16)).mean((0, 2))  # by position in the iteration
    assert mean_rewards == pytest.approx([3 if prioritized else 2.5] * 4, abs=0.15)


def test_priorities_return_after_fixed_delay(monkeypatch):
    """So the weights depend neither on timing nor on when checkpoints and evaluations wait for the GPU."""
    install_fake_cuda(monkeypatch, dueling)
    plain = train(dueling, run_dir="plain", **FOUR_UPDATES_PER_ITERATION)
    interrupted = train(dueling, checkpoint_frequency=48, eval_frequency=64, **FOUR_UPDATES_PER_ITERATION)
    assert are_weights_equal(load_tensors(plain), load_tensors(interrupted))


def test_captured_evaluation_equals_eager_evaluation(monkeypatch):
    cuda = install_fake_cuda(monkeypatch, double_dqn_atari)
    changes = {"total_timesteps": 2, "eval_episodes": 4, "eval_epsilon": 0.5}
    changes |= {"eval_max_frames": 400, "gamma": 0.5, "precision": "fp32"}
    eager, captured = (
        read_evaluation(train(double_dqn_atari, run_dir=str(on), compile=on, **changes)) for on in (False, True)
    )
    assert captured == eager | {"predicted_value": pytest.approx(eager["predicted_value"], abs=1e-3)}
    assert len(set(captured["returns"])) > 1 and cuda.graphs[-1].replay_count > 5


def make_graph(function):
    return double_dqn_atari.CudaGraph(SimpleNamespace(device=Device("cpu"), args=double_dqn_atari.Args()), function)


def test_rmsprop_is_capturable(monkeypatch):
    cuda = install_fake_cuda(monkeypatch, double_dqn_atari)
    changes = FREQUENT | {"optimizer": "rmsprop", "precision": "fp32"}
    changes |= {"learning_starts": 24, "total_timesteps": 56}
    eager = read_scalars(train(double_dqn_atari, run_dir="eager", **changes))["losses/q_values"]
    assert read_scalars(train(double_dqn_atari, compile=True, **changes))["losses/q_values"] == eager
    assert 8 - 3 in [graph.replay_count for graph in cuda.graphs]


def test_graph_runs_each_call_once_and_freezes_python_values(monkeypatch):
    install_fake_cuda(monkeypatch, double_dqn_atari)
    total, factors = torch.zeros(()), iter(range(1, 9))
    graph = make_graph(lambda x: total.add_(next(factors) * x) + 0)
    assert [graph(torch.tensor(10.0**power)).item() for power in range(6)] == [1, 21, 321, 4321, 44321, 444321]


def test_graph_cannot_read_to_host(monkeypatch):
    install_fake_cuda(monkeypatch, double_dqn_atari)
    graph = make_graph(lambda x: x.item())
    assert [graph(torch.tensor(value)) for value in range(3)] == [0, 1, 2]
    with pytest.raises(RuntimeError, match="during capture"):
        graph(torch.tensor(3))


def test_unreachable_graphs_are_freed_before_capture(monkeypatch):
    install_fake_cuda(monkeypatch, double_dqn_atari)
    old, new = (make_graph(torch.neg) for _ in range(2))
    old.owner = old  # a reference cycle, as between an agent and its graphs
    old = weakref.ref(old)
    assert [new(torch.tensor(value)).item() for value in range(4)] == [0, -1, -2, -3]
    assert old() is None


def test_compile_is_announced_once(monkeypatch, capsys):
    install_fake_cuda(monkeypatch, double_dqn_atari)
    train(double_dqn_atari, **FOUR_UPDATES_PER_ITERATION)
    assert capsys.readouterr().out.count("Compiling the update") == 1


@pytest.mark.parametrize(("has_triton", "is_ampere"), [(True, True), (True, False), (False, True)])
def test_compile_requires_triton_and_ampere(has_triton, is_ampere, monkeypatch):
    monkeypatch.setattr(double_dqn_atari.util, "find_spec", lambda name: has_triton)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: is_ampere)
    monkeypatch.setattr(torch, "compile", lambda function, **options: "compiled")
    agent = SimpleNamespace(device=Device("cpu"), args=double_dqn_atari.Args())
    (function,) = double_dqn_atari.compile_functions(agent, torch.neg)
    assert function == ("compiled" if has_triton and is_ampere else torch.neg)


def test_tf32_is_enabled_only_on_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for cuda, expected in (True, "high"), (False, "highest"):
        double_dqn_atari.configure_device(double_dqn_atari.Args(cuda=cuda))
        assert torch.get_float32_matmul_precision() == expected
