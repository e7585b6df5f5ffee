"""Stopping a run, by any means, and resuming it."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import time
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from documents import ROOT
from helpers import (
    are_weights_equal,
    cartpole_ddqn,
    double_dqn_atari,
    get_test_id,
    load_run,
    load_tensors,
    posix_only,
    raises_run_error,
    read_all_files,
    read_config,
    read_evaluation,
    read_scalars,
    train,
)
from helpers import dueling_ddqn_per_atari as dueling
from processes import build_command, run_command, start_command, wait_until

from dqn_replay import ReplayBuffer

pytestmark = pytest.mark.usefixtures("small_networks")
NO_SCHEDULES = {"exploration_fraction": 0, "end_lr_fraction": 1}


def assert_same_run(a, b):
    assert are_weights_equal(load_tensors(a), load_tensors(b))
    assert [path.name for path in sorted(Path(a).glob("checkpoint*"))] == [
        f"checkpoint-{read_evaluation(b)['step']}.replay",
        "checkpoint.pt",
    ]
    for tag in "losses/td_loss", "charts/episodic_return":
        assert read_scalars(a)[tag] == read_scalars(b)[tag]


def test_cartpole_resumes_exactly_mid_episode():
    train(cartpole_ddqn, total_timesteps=337, **NO_SCHEDULES)
    assert len(load_tensors("run", "checkpoint.pt")["record"]) > 1
    time.sleep(1)  # TensorBoard orders event files by their second, and then by process id
    run_command(build_command(cartpole_ddqn, total_timesteps=500, **NO_SCHEDULES))
    assert_same_run("run", train(cartpole_ddqn, run_dir="uninterrupted", total_timesteps=500, **NO_SCHEDULES))


@pytest.mark.parametrize("script", [double_dqn_atari, dueling], ids=get_test_id)
def test_checkpoint_round_trip(script):
    changes = {"target_network_frequency": 290, "learning_starts": 280}
    directory = train(script, **changes)
    saved = read_all_files(directory)
    before = load_tensors(directory, "checkpoint.pt")
    agent, replay = load_run(script, total_timesteps=900, **changes)
    assert (agent.step, agent.schedule_steps) == (300, 300)
    assert agent.rng.bit_generator.state != np.random.default_rng(1).bit_generator.state
    assert not are_weights_equal(agent.q_network.state_dict(), agent.target_network.state_dict())
    assert [state["step"] for state in agent.optimizer.state.values()] == [5] * len(load_tensors(directory))

    script.RunDirectory(agent.args).save_checkpoint(agent, replay)
    after = load_tensors(directory, "checkpoint.pt")
    for name in "rng", "python_rng", "numpy_rng", "optimizer.param_groups":
        assert after.pop(name) == before.pop(name)
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert read_all_files(directory)["checkpoint-300.replay"] == saved["checkpoint-300.replay"]


@pytest.mark.parametrize("script", [dueling, cartpole_ddqn], ids=get_test_id)
def test_finished_run_is_only_evaluated_and_extends(script):
    changes = {"exploration_fraction": 2, "end_e": 0.4, "log_frequency": 80, "train_frequency": 50}
    finished = read_all_files(train(script, **changes))
    for step_count in 300, 100:
        files = read_all_files(train(script, total_timesteps=step_count, **changes))
        assert files["evaluations.jsonl"].endswith(2 * finished["evaluations.jsonl"])
        assert all(files[name] == finished[name] for name in finished.keys() - {"evaluations.jsonl", "config.json"})

    logged = read_scalars(train(script, total_timesteps=500, eval_episodes=2, **changes))
    assert [value for _, value in logged["charts/epsilon"]] == pytest.approx([0.92, 0.84, 0.76, 0.68, 0.6, 0.52])
    assert [step for step, _ in logged["eval/episodic_return"]] == [300, 300, 300, 500]
    assert len(ReplayBuffer.load("run/checkpoint-500.replay")) > 400


def test_changed_hyperparameters_are_rejected():
    before = read_all_files(train(double_dqn_atari, total_timesteps=2))
    with raises_run_error("was started with env_id='toy_envs:Drift-v0'$"):
        train(double_dqn_atari, env_id="toy_envs:Counter-v0", gamma=0.9, total_timesteps=400, precision="fp32")
    with raises_run_error(r"was started by another script than dueling_ddqn_per_atari\.py"):
        train(dueling)
    assert read_all_files("run") == before


@pytest.mark.parametrize("name", ["model.pt", "train.py", "config.json"])
def test_foreign_directory_is_rejected(name):
    Path("run").mkdir()
    Path("run", name).write_text('{"mine": 1}')
    with raises_run_error("but no run"):
        train(cartpole_ddqn)
    assert read_all_files("run") == {name: b'{"mine": 1}'}


@pytest.mark.parametrize("name", ["checkpoint.pt", "checkpoint-300.replay", "config.json"])
def test_truncated_file_is_named(name):
    path = train(cartpole_ddqn) / name
    path.write_bytes(path.read_bytes()[:-100])
    with raises_run_error(name):
        train(cartpole_ddqn, total_timesteps=400)


def test_corrupt_checkpoint_is_named():
    path = train(cartpole_ddqn, hidden_sizes=(200, 200)) / "checkpoint.pt"
    data = path.read_bytes()
    path.write_bytes(data[:100_000] + bytes(4096) + data[104_096:])
    with raises_run_error(r"checkpoint\.pt: CRC mismatch"):
        train(cartpole_ddqn, hidden_sizes=(200, 200), total_timesteps=400)


def test_missing_replay_file_is_rejected():
    os.remove(train(cartpole_ddqn) / "checkpoint-300.replay")
    before = read_all_files("run")
    with raises_run_error(r"cannot resume .*checkpoint-300\.replay"):
        train(cartpole_ddqn, total_timesteps=400)
    assert read_all_files("run") == before


@pytest.mark.parametrize("name", ["format-1-run", "release-0.2-run", "release-0.3-run"])
def test_released_run_resumes(name):
    shutil.copytree(ROOT / "tests/data" / name, "run")
    state = load_tensors(train(cartpole_ddqn, **read_config()["args"] | {"total_timesteps": 310}), "checkpoint.pt")
    assert (state["step"], state["schedule_steps"], state["optimizer"][0]["step"]) == (310, 300, 55)


def test_extension_after_learning_rate_reaches_zero_is_rejected():
    before = read_all_files(train(cartpole_ddqn, end_lr_fraction=0))
    with raises_run_error("has decayed its learning rate to 0"):
        train(cartpole_ddqn, end_lr_fraction=0, total_timesteps=400)
    assert read_all_files("run") == before


@posix_only
@pytest.mark.parametrize(("script", "name"), [(cartpole_ddqn, "SIGHUP"), (dueling, "SIGTERM")], ids=get_test_id)
def test_signal_saves_checkpoint(script, name):
    number = getattr(signal, name)
    changes = {"run_dir": None, "exp_name": "it's $mine", "checkpoint_frequency": 210, "total_timesteps": 10**6}
    process = start_command(build_command(script, **changes), "errors.log")
    try:
        wait_until(lambda: list(Path().glob("runs/*/checkpoint.pt")))
        (directory,) = Path("runs").iterdir()
        with raises_run_error("cannot lock"):
            train(script, **changes | {"run_dir": str(directory)})
    finally:
        os.kill(process.pid, number)
        process.join()
    lines = Path("errors.log").read_text(encoding="utf-8").splitlines()
    assert process.exitcode == 128 + number
    step = load_tensors(directory, "checkpoint.pt")["step"]
    assert lines[-1] == f"Stopped at step {step}. To resume, pass --run-dir {str(directory)!r}"
    run_command([script.__file__, "--run-dir", str(directory), "--total-timesteps", str(step + 8)])
    assert read_evaluation(directory)["step"] == step + 8


def train_quietly(directory, changes):
    os.chdir(directory)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    train(cartpole_ddqn, **changes)


@posix_only
def test_repeated_kills_change_nothing(tmp_path):
    changes = {"total_timesteps": 600, "log_frequency": 6}
    rng = random.Random(0)
    checkpoint = Path("run/checkpoint.pt")

    def get_modification_time():
        return checkpoint.exists() and checkpoint.stat().st_mtime_ns

    for _ in range(10):  # with a checkpoint at every second step, most kills land inside one
        before = get_modification_time()
        process = multiprocessing.Process(target=train_quietly, args=(tmp_path, changes | {"checkpoint_frequency": 2}))
        process.start()
        wait_until(lambda: get_modification_time() != before or not process.is_alive())  # noqa: B023
        time.sleep(rng.random() * 0.03)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    time.sleep(1)  # TensorBoard orders event files by their second, and then by process id
    assert_same_run(train(cartpole_ddqn, **changes), train(cartpole_ddqn, run_dir="uninterrupted", **changes))


def test_full_disk_keeps_last_checkpoint(monkeypatch):
    changes = {"total_timesteps": 50, "checkpoint_frequency": 40, "log_frequency": 10, "learning_starts": 20}
    changes |= NO_SCHEDULES
    started = train(cartpole_ddqn, **changes | {"total_timesteps": 30})
    uninterrupted = train(cartpole_ddqn, run_dir="uninterrupted", **changes)

    def fsync(descriptor):
        if next(write_indices) >= failing_write:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    for failing_write in range(10):
        write_indices = count()
        run_dir = shutil.copytree(started, f"run-{failing_write}")
        with monkeypatch.context() as patch, raises_run_error(r"cannot write .*No space"):
            patch.setattr(os, "fsync", fsync)
            train(cartpole_ddqn, run_dir=run_dir, **changes)
        assert_same_run(train(cartpole_ddqn, run_dir=run_dir, **changes), uninterrupted)
