"""Each benchmark runs once, at a tiny size. The tests check what it reports, and never how fast anything was."""

import pickle
import runpy
import sys
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from documents import ROOT

BREAKOUT = "BreakoutNoFrameskip-v4"


@pytest.fixture
def run_benchmark(monkeypatch, capsys):
    """Return a function that returns the cells of the printed tables' rows, by their first cell."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("replay_timing.ROUND_SECONDS", 0)
    monkeypatch.setattr("replay_timing.ROUND_COUNT", 1)

    def run_benchmark(name, **flags):
        benchmark = import_module(name)
        benchmark.main(benchmark.Args(**flags))
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        rows = [[cell.strip() for cell in line.replace("\\", "").split("|")[1:-1]] for line in lines]
        return {row[0]: row[1:] for row in rows if not row[0].startswith("---")}

    return run_benchmark


def parse_number(cell):
    return float(cell.split()[0].replace(",", ""))


def test_every_benchmark_has_test():
    names = {path.stem for path in ROOT.glob("benchmarks/*.py") if "class Args" in path.read_text(encoding="utf-8")}
    assert {name for name in names if f"test_{name}" not in globals()} == {"sb3_dqn"}  # training.py runs that one


def test_training(run_benchmark, monkeypatch):
    def run_in_this_process(command, cwd, **_):
        monkeypatch.setattr(sys, "argv", [str(command[1]), *command[2:]])
        with chdir(cwd):
            runpy.run_path(sys.argv[0], run_name="__main__")
        return SimpleNamespace(poll=lambda: 0, returncode=0)

    monkeypatch.setattr("training.psutil", SimpleNamespace(Popen=run_in_this_process))
    monkeypatch.setattr("training.WARM_UP", 0)
    script, sb3_flags = "double_dqn_atari.py --train-frequency 400", "--num-envs 1 --train-frequency 400"
    rows = run_benchmark("training", games=("Breakout",), scripts=(script,), sb3_flags=(sb3_flags,), steps=800)
    speed, ratio, *_ = map(parse_number, rows[script])
    baseline_speed, baseline_ratio, *_ = map(parse_number, rows[f"Stable-Baselines3 {sb3_flags}"])
    assert (ratio, baseline_ratio) == (pytest.approx(speed / baseline_speed, rel=0.05, abs=0.01), 1)


def test_cpu_contention(run_benchmark, monkeypatch):
    """test_training covers `time_run`, which would start eight processes here."""

    def time_run(*_, **variables):
        return SimpleNamespace(steps_per_second=200 if "OMP_NUM_THREADS" in variables else 150)

    monkeypatch.setattr("cpu_contention.time_run", time_run)
    assert list(run_benchmark("cpu_contention").values())[1:] == [["150", "200", "0.75"]] * 3


def test_latency(run_benchmark):
    rows = run_benchmark("latency", env_id=BREAKOUT, episodes=(1,), rows=(80,), log_points=3)
    names = [name.split(",")[0] for name in rows][1:]
    assert names == ["evaluation of 1 episodes", "saving 80 transitions", "restoring 80 transitions", "3 log points"]


def test_replay(run_benchmark, monkeypatch):
    """The other baselines need environments of their own."""

    def measure_in_this_process(command, input, stdout):
        result = import_module("replay_timing").measure_buffer(*pickle.loads(input))
        return SimpleNamespace(returncode=0, stdout=pickle.dumps(result))

    monkeypatch.setattr("replay.subprocess", SimpleNamespace(run=measure_in_this_process, PIPE=None))
    flags = {"env_ids": (BREAKOUT,), "capacity": 10_000, "recorded": 1000, "baselines": ("Stable-Baselines3",)}
    rows = run_benchmark("replay", chart=Path("chart.svg"), **flags)
    assert parse_number(rows["Stable-Baselines3"][1]) == pytest.approx(4 * 84 * 84, rel=0.2)
    assert len(rows["dqn_replay, Breakout"]) == len(rows["Prioritized"]) == 7
    assert "Stable-Baselines3" in Path("chart.svg").read_text(encoding="utf-8")


def test_replay_batches(run_benchmark):
    rows = run_benchmark("replay_batches", capacity=5000, recorded=2000, batch_size=2, num_threads=1)
    time, ratio = rows["dqn_replay, 5,000 frames"][1].strip("x)").split(" (")
    best_time = min(parse_number(rows[name][1]) for name in ("TorchRL, 5,000 frames", "TorchRL, 500 stacks"))
    assert float(ratio) == pytest.approx(best_time / parse_number(time), rel=0.02, abs=0.06)
    assert {"C-contiguous", "channels-last"} <= rows.keys()


def test_replay_memory(run_benchmark):
    assert 0.2 < float(run_benchmark("replay_memory", env_ids=(BREAKOUT,), steps=400)[BREAKOUT][0]) < 0.6
    assert list(run_benchmark("replay_memory", fill=BREAKOUT, capacity=160, turns=1)) == ["Steps", "80", "160"]


def test_sb3_buffer(run_benchmark):
    rows = run_benchmark("sb3_buffer", capacity=200, their_capacity=100, recorded=100, rounds=1, steps=4)
    assert {name: cells[0] for name, cells in rows.items()} == {
        "Buffer": "capacity",
        "dqn_replay": "200",
        "Stable-Baselines3": "100",
    }


def test_interval_coverage(run_benchmark):
    *_, coverage = run_benchmark("interval_coverage", trials=400, statistics=("mean",))["mean"]
    assert 80 < float(coverage) < 92  # 10 very skewed seeds


def test_experiment_tools(run_benchmark, monkeypatch):
    def run_in_this_process(command, **_):
        monkeypatch.setattr(sys, "argv", command[3:])
        with pytest.raises(SystemExit) as raised:
            runpy.run_module(command[3], run_name="__main__")
        assert not raised.value.code

    monkeypatch.setattr("experiment_tools.subprocess", SimpleNamespace(run=run_in_this_process, DEVNULL=None))
    monkeypatch.setattr("dqn_tools.compare.plots.save_figure", lambda *_: None)
    rows = run_benchmark("experiment_tools", steps=100_000, env_ids=(BREAKOUT,))
    assert {"dqn-compare, 10 such runs", "dqn-sweep, 50 runs planned and their flags validated"} <= rows.keys()
    assert rows["BreakoutNoFrameskip-v4__double_dqn_atari_learning-rate_1e-3_n-step_3__5"][0] == "finished"
