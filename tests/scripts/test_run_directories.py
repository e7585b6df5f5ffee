"""A directory belongs to one experiment, and keeps all that it has produced."""

import errno
import io
import json
import os
import re
import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from documents import ROOT
from helpers import (
    are_weights_equal,
    cartpole_ddqn,
    double_dqn_atari,
    dqn_atari,
    import_patched_script,
    load_tensors,
    posix_only,
    raises_run_error,
    read_all_files,
    read_config,
    read_evaluation,
    read_evaluations,
    train,
)

from dqn_replay import Forecast, ReplayBuffer

pytestmark = pytest.mark.usefixtures("small_networks")
NEW_TARGET = "td_target = batch.returns +", "td_target = 2 * batch.returns +"


def test_run_without_replay_file_is_evaluated():
    os.remove(train(cartpole_ddqn) / "checkpoint-300.replay")
    report = read_evaluation(train(cartpole_ddqn, eval_episodes=7))
    assert (report["step"], len(report["returns"])) == (300, 7)


@pytest.mark.parametrize("step_count", [300, 400])
def test_run_without_checkpoint_is_rejected(step_count):
    os.remove(train(cartpole_ddqn) / "checkpoint.pt")
    before = read_all_files("run")
    with raises_run_error(r"cannot resume .*checkpoint\.pt"):
        train(cartpole_ddqn, total_timesteps=step_count)
    assert read_all_files("run") == before


def test_release_0_1_run_without_checkpoint_keeps_model():
    shutil.copytree(ROOT / "tests/data/format-1-run", "run")
    Path("run/checkpoint.pt").rename("old.pt")
    torch.save(load_tensors(".", "old.pt")["q_network"], "run/model.pt")
    Path("run/evaluation.json").write_text('{"step": 300}')
    before = read_all_files("run")
    with raises_run_error("cannot resume"):
        train(cartpole_ddqn, **read_config()["args"] | {"total_timesteps": 400})
    assert read_all_files("run") == before


def test_repeat_applies_new_flags_without_training():
    first = read_all_files(train(cartpole_ddqn))
    report = read_evaluation(train(cartpole_ddqn, total_timesteps=10, eval_episodes=100, eval_epsilon=1))
    assert (report["step"], len(report["returns"]), report["protocol"]["epsilon"]) == (300, 100, 1)
    assert 18 < report["mean_return"] < 27  # a random policy
    assert read_evaluations("run") == [json.loads(first["evaluation.json"]), report]
    now = read_all_files(train(cartpole_ddqn, save_model=True, capture_video=True))
    assert now["cartpole_ddqn.cleanrl_model"] == first["model.pt"] and now["video.mp4"]
    assert now["checkpoint.pt"] == first["checkpoint.pt"] and read_config()["args"]["total_timesteps"] == 300
    extended = read_all_files(train(cartpole_ddqn, total_timesteps=310, save_model=True))
    assert extended["cartpole_ddqn.cleanrl_model"] == extended["model.pt"] != first["model.pt"]


def test_edited_script_is_snapshotted():
    train(cartpole_ddqn)
    train(script := import_patched_script(cartpole_ddqn, NEW_TARGET))
    for steps in 310, 320:
        train(script, total_timesteps=steps)
    copies = [(Path("run", code["file"]).read_bytes(), code["from_step"]) for code in read_config()["code"]]
    original, edited = (Path(module.__file__).read_bytes() for module in (cartpole_ddqn, script))
    assert copies == [(original, 0), (edited, 300), (edited, 310)]


def test_other_script_is_rejected():
    before = read_all_files(train(dqn_atari, exp_name="x", total_timesteps=2))
    with raises_run_error(r"was started by another script than double_dqn_atari\.py"):
        train(double_dqn_atari, exp_name="x")
    assert read_all_files("run") == before


def test_invalid_stored_arguments_are_reported(monkeypatch):
    train(dqn_atari, total_timesteps=2)
    monkeypatch.setattr(sys, "argv", ["cartpole_ddqn.py", "--run-dir", "run"])
    with pytest.raises(SystemExit, match=r"stored in --run-dir are invalid for this script: .*eval_frequency"):
        runpy.run_path(cartpole_ddqn.__file__, run_name="__main__")


def test_simultaneous_runs_get_separate_directories():
    first, second = (cartpole_ddqn.RunDirectory(cartpole_ddqn.Args()).path for _ in range(2))
    assert first != second and re.fullmatch(r"CartPole-v1__cartpole_ddqn__1__\d+", first.name)


def test_gpu_default_num_envs_and_stored_runs(monkeypatch):
    train(double_dqn_atari, num_envs=0, total_timesteps=8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for changes, expected in ({}, 64), ({"cuda": False}, 8), ({"run_dir": "run"}, 8), ({"num_envs": 3}, 3):
        double_dqn_atari.check(args := double_dqn_atari.Args(env_id="toy_envs:Drift-v0", **changes))
        assert args.num_envs == expected


def test_tilde_is_expanded(monkeypatch, tmp_path):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    train(cartpole_ddqn, run_dir="~/x", total_timesteps=2)
    train(cartpole_ddqn, run_dir="~/y", total_timesteps=2, load_model="~/x/model.pt")
    assert os.listdir() == ["home"] and are_weights_equal(load_tensors("home/x"), load_tensors("home/y"))


def test_wandb_id_belongs_to_run():
    first = read_config(train(cartpole_ddqn, total_timesteps=2))["wandb_id"]
    assert read_config(train(cartpole_ddqn, total_timesteps=4))["wandb_id"] == first
    shutil.rmtree("run")
    assert read_config(train(cartpole_ddqn, total_timesteps=2))["wandb_id"] != first


def test_replay_memory_shortage_saves_and_stops(monkeypatch):
    requested_frames = []

    def forecast(replay, frames):
        requested_frames.append(frames)
        return Forecast(10**9, "it needs 3 GB, and the limit is 1 GB" if len(replay) > 150 else None, 70_000)

    monkeypatch.setattr(ReplayBuffer, "forecast", forecast)
    with raises_run_error(r"needs 3 GB, and the limit is 1 GB; .* --buffer-size 70000"):
        train(cartpole_ddqn, total_timesteps=5000)
    assert requested_frames == [5000, 5000] and load_tensors("run", "checkpoint.pt")["step"] == 200


def test_closed_pipe_saves_checkpoint(monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb", buffering=0) as pipe, pytest.raises(OSError) as raised:
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe, write_through=True))
        train(cartpole_ddqn, eval_frequency=100)
    assert raised.value.errno in (errno.EPIPE, errno.EINVAL) and load_tensors("run", "checkpoint.pt")["step"] == 100


@posix_only
def test_ignored_sighup_stays_ignored(monkeypatch):
    monkeypatch.setattr(cartpole_ddqn.Agent, "update_network", lambda *_: signal.raise_signal(signal.SIGHUP))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert read_evaluation(train(cartpole_ddqn))["step"] == 300


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_signal_exit_code(name, monkeypatch):
    monkeypatch.setattr(cartpole_ddqn.Agent, "update_network", lambda *_: signal.raise_signal(signal.Signals[name]))
    with pytest.raises(SystemExit) as raised:
        train(cartpole_ddqn)
    assert raised.value.code == 128 + signal.Signals[name] and load_tensors("run", "checkpoint.pt")["step"] == 202
