"""The CUDA loop: graph capture and asynchronous copies, on a fake GPU and, where there is one, a real GPU."""

import copy
import weakref

import numpy as np
import pytest
import torch
from fake_cuda import Device, Wait, install_fake_cuda
from helpers import (
    ATARI,
    DOOM,
    FAST_ENV,
    are_weights_equal,
    cartpole_ddqn,
    double_dqn_atari,
    get_test_id,
    import_patched_script,
    load_run,
    load_tensors,
    maddpg_per,
    needs_cuda,
    posix_only,
    read_all_files,
    read_evaluation,
    read_scalars,
    train,
)
from helpers import dueling_ddqn_per_atari as dueling

FREQUENT = {"target_network_frequency": 20, "log_frequency": 4, "train_frequency": 8, "gradient_steps": 2}
FOUR_UPDATES_PER_ITERATION = FAST_ENV | {
    "learning_starts": 32,
    "total_timesteps": 96,
    "num_envs": 16,
    "n_step": 1,
    "compile": True,
}


@pytest.mark.parametrize(
    "script", [*ATARI[1:], *(pytest.param(script, marks=posix_only) for script in DOOM)], ids=get_test_id
)
def test_captured_run_equals_eager_run(script, monkeypatch):
    cuda = install_fake_cuda(monkeypatch, script)
    changes = FREQUENT | ({"prioritized_replay": True} if script in DOOM else FAST_ENV | {"max_grad_norm": 0.1})
    for step_count in 48, 72:
        eager = train(script, run_dir="eager", learning_starts=24, total_timesteps=step_count, **changes)
        captured = train(script, learning_starts=24, total_timesteps=step_count, compile=True, **changes)
    assert are_weights_equal(load_tensors(eager), load_tensors(captured))
    assert read_all_files(eager)["checkpoint-72.replay"] == read_all_files(captured)["checkpoint-72.replay"]
    assert all(
        read_scalars(eager)[tag] == read_scalars(captured)[tag] for tag in ("losses/td_loss", "losses/grad_norm")
    )
    assert [graph.replay_count for graph in cuda.graphs].count(6 - 3) == 2


@pytest.mark.parametrize("script", ATARI, ids=get_test_id)
def test_loop_never_waits_for_updates_just_queued(script, monkeypatch):
    cuda = install_fake_cuda(monkeypatch, script)
    logged = read_scalars(train(script, log_frequency=4, **FOUR_UPDATES_PER_ITERATION))
    assert cuda.waits[:3] == [Wait(completed_updates=count, queued_updates=2) for count in (4, 8, 12)]
    assert [step for step, _ in logged["losses/td_loss"]] == list(range(36, 97, 4))


@pytest.mark.parametrize(
    "edit",
    [
        ("self.acting_graph(torch.from_numpy(obs))", "self.acting_graph(torch.from_numpy(obs)).cpu()"),
        ('delay_steps=args.num_envs if agent.device.type == "cuda" else 0', "delay_steps=4"),
        ("run.write_scalars(delay_steps=args.num_envs)", "run.write_scalars()"),
    ],
    ids=["acting", "priorities", "logging"],
)
def test_fake_cuda_detects_stall(edit, monkeypatch):
    cuda = install_fake_cuda(monkeypatch, script := import_patched_script(dueling, edit))
    train(script, log_frequency=8, **FOUR_UPDATES_PER_ITERATION | {"total_timesteps": 64})
    assert any(wait.queued_updates < 2 for wait in cuda.waits if wait.completed_updates <= 4)


def test_fake_cuda_detects_read_without_wait(monkeypatch):
    script = import_patched_script(dueling, ("event.synchronize()", "None"))
    install_fake_cuda(monkeypatch, script)
    with pytest.raises(AssertionError, match="read a copy without waiting"):
        train(script, **FOUR_UPDATES_PER_ITERATION)


def test_priorities_return_after_fixed_delay(monkeypatch):
    """So the weights depend neither on timing nor on when checkpoints and evaluations wait for the GPU."""
    install_fake_cuda(monkeypatch, dueling)
    plain = train(dueling, run_dir="plain", **FOUR_UPDATES_PER_ITERATION)
    interrupted = train(dueling, checkpoint_frequency=48, eval_frequency=68, **FOUR_UPDATES_PER_ITERATION)
    assert are_weights_equal(load_tensors(plain), load_tensors(interrupted))


def test_captured_evaluation_equals_eager_evaluation(monkeypatch):
    cuda = install_fake_cuda(monkeypatch, double_dqn_atari)
    changes = {"env_id": "MinAtar/Breakout-v1", "total_timesteps": 2, "eval_episodes": 4, "eval_epsilon": 0.5}
    changes |= {"eval_max_frames": 400, "gamma": 0.5, "precision": "fp32"}
    eager, captured = (
        read_evaluation(train(double_dqn_atari, run_dir=str(on), compile=on, **changes)) for on in (False, True)
    )
    assert captured == eager | {"predicted_value": pytest.approx(eager["predicted_value"], abs=1e-3)}
    assert len(set(captured["returns"])) > 1 and cuda.graphs[0].replay_count > 5


def test_gpu_evaluation_budget_counts_resets(monkeypatch):
    install_fake_cuda(monkeypatch, double_dqn_atari)
    train(double_dqn_atari, learning_starts=0, total_timesteps=3, eval_frequency=2, eval_episodes=2, eval_max_frames=20)
    assert load_tensors("run", "checkpoint.pt")["eval_steps"] == 2 * (1000 + 2 * 5)


def test_rmsprop_is_capturable(monkeypatch):
    cuda = install_fake_cuda(monkeypatch, double_dqn_atari)
    changes = FREQUENT | FAST_ENV | {"optimizer": "rmsprop", "precision": "fp32"}
    changes |= {"learning_starts": 24, "total_timesteps": 56}
    eager = read_scalars(train(double_dqn_atari, run_dir="eager", **changes))["losses/q_values"]
    assert read_scalars(train(double_dqn_atari, compile=True, **changes))["losses/q_values"] == eager
    assert 8 - 3 in [graph.replay_count for graph in cuda.graphs]


def test_graph_runs_each_call_once_and_freezes_python_values(monkeypatch):
    install_fake_cuda(monkeypatch, double_dqn_atari)
    total, factors = torch.zeros(()), iter(range(1, 9))
    graph = double_dqn_atari.CudaGraph(lambda x: total.add_(next(factors) * x) + 0, Device("cpu"), enabled=True)
    assert [graph(torch.tensor(10.0**power)).item() for power in range(6)] == [1, 21, 321, 4321, 44321, 444321]


def test_graph_cannot_read_to_host(monkeypatch):
    install_fake_cuda(monkeypatch, double_dqn_atari)
    graph = double_dqn_atari.CudaGraph(lambda x: x.item(), Device("cpu"), enabled=True)
    assert [graph(torch.tensor(value)) for value in range(3)] == [0, 1, 2]
    with pytest.raises(RuntimeError, match="during capture"):
        graph(torch.tensor(3))


def test_unreachable_graphs_are_freed_before_capture(monkeypatch):
    install_fake_cuda(monkeypatch, double_dqn_atari)
    old, new = (double_dqn_atari.CudaGraph(torch.neg, Device("cpu"), enabled=True) for _ in range(2))
    old.owner = old  # a reference cycle, as between an agent and its graphs
    old = weakref.ref(old)
    assert [new(torch.tensor(value)).item() for value in range(4)] == [0, -1, -2, -3]
    assert old() is None


def test_tf32_is_enabled_only_on_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for cuda, expected in (True, "high"), (False, "highest"):
        double_dqn_atari.configure_device(double_dqn_atari.Args(cuda=cuda))
        assert torch.get_float32_matmul_precision() == expected


@needs_cuda
@pytest.mark.parametrize("script", ATARI[1:3], ids=get_test_id)
@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_gpu_captured_run_equals_eager_run_and_resumes_across_devices(script, optimizer):
    changes = {"optimizer": optimizer, "num_envs": 16, "target_network_frequency": 40, "log_frequency": 4}
    eager = read_scalars(train(script, run_dir="eager", cuda=True, **changes))["losses/td_loss"]
    captured = read_scalars(train(script, cuda=True, compile=True, **changes))["losses/td_loss"]
    assert np.array(captured) == pytest.approx(np.array(eager), rel=2e-2, abs=1e-5)
    train(script, total_timesteps=400, cuda=False, **changes)
    assert read_evaluation(train(script, total_timesteps=500, cuda=True, compile=True, **changes))["step"] == 500
    assert load_tensors("run", "checkpoint.pt")["optimizer"][0]["step"] == 75


@needs_cuda
@pytest.mark.parametrize("script", [*ATARI, cartpole_ddqn, maddpg_per], ids=get_test_id)
def test_gpu_seed_determines_weights_across_resume(script):
    changes = {"cuda": True} | ({"compile": True} if hasattr(script.Args, "compile") else {})
    for step_count in 300, 400:
        first = train(script, run_dir="first", total_timesteps=step_count, **changes)
        second = train(script, run_dir="second", total_timesteps=step_count, eval_frequency=40, **changes)
    assert read_evaluation(first)["step"] == 400
    assert are_weights_equal(load_tensors(first), load_tensors(second))


@needs_cuda
def test_gpu_update_never_synchronizes():
    train(dueling)
    agent, replay = load_run(dueling, total_timesteps=400, cuda=True, compile=True)
    for index in range(12):
        torch.cuda.set_sync_debug_mode("error" if index > 3 else "default")
        try:
            agent.update_network(replay)
            agent.update_network(replay)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        obs = torch.from_numpy(replay.sample(2).obs)
        torch.testing.assert_close(agent.acting_graph(obs), copy.deepcopy(agent.q_network)(obs.cuda()))
        first, second = (get_priorities() for *_, get_priorities in agent.pending_errors)
        agent.update_priorities(replay)
        assert not np.array_equal(first, second)  # each output was copied before the next replay overwrote it
