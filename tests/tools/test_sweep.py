"""dqn-sweep, on a stub script that starts quickly."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import make_dataclass, replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import tyro
from documents import ROOT
from fake_runs import RETURN, write_events, write_native_run

from dqn_tools.console import parse_arguments
from dqn_tools.sweep import command as sweep
from dqn_tools.sweep import progress, slurm
from dqn_tools.sweep.local import create_queues
from dqn_tools.sweep.plan import Args, Machine, plan_runs

SCRIPT, FIRST_RUN = Path("my script.py"), Path("out/A_B__my_script__1")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
MODULE_STUBS = {
    "torch.py": "get_num_threads = lambda: 64\nclass cuda: device_count = lambda: 2",
    "joblib.py": "cpu_count = lambda: 7",
}
# The commands that the sweep and submitit use. sbatch starts every task of the array; queued-* files list the jobs.
SLURM_STUBS = {
    "sbatch": """
        last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
        for task in $(seq 0 ${last:-0}); do
            if [ -n "$last" ]; then id=$$_$task array="SLURM_ARRAY_JOB_ID=$$ SLURM_ARRAY_TASK_ID=$task"; else id=$$; fi
            echo "$array SLURM_JOB_ID=$id" > "environment-$id"; echo "$1" > "script-$id"; scontrol requeue $id
        done
        echo Submitted batch job $$""",
    "scontrol": """
        touch "queued-$2" "queued-$2.$$"
        (env $(cat "environment-$2") ID=$2 sh "$(cat "script-$2")"; rm "queued-$2.$$") >> slurm.log 2>&1 &""",
    "srun": 'while [ "$2" != -u ]; do shift; done; echo $$ > "pid-$ID"; exec "$@"',
    "squeue": "ls | sed -n 's/^queued-\\(.*\\)\\..*/\\1/p'",
}


@pytest.fixture(autouse=True)
def install_stubs(use_temporary_directory, monkeypatch):
    shutil.copy(ROOT / "tests/tools/stub_script.py", SCRIPT)
    for name, source in MODULE_STUBS.items():
        Path(name).write_text(source)
    monkeypatch.setattr("dqn_tools.sweep.local.POLL_SECONDS", 0.02)
    yield
    for path in Path().glob("block-*"):
        path.unlink()


def make_args(**changes):
    return Args(**{"scripts": (str(SCRIPT),), "env_ids": ("A/B",), "seeds": (1,), "out": Path("out")} | changes)


def run_sweep(*flags, **changes):
    return sweep.main(make_args(**changes), list(flags))


def start_sweep(*flags):
    command = [sys.executable, "-m", "dqn_tools.sweep", "--scripts", SCRIPT, "--env-ids", "A/B", "--out", "out"]
    return subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def count_launches():
    return [len(path.read_text()) for path in sorted(Path("out").glob("*/launches"))]


def read_json(path):
    return json.loads(path.read_text())


def read_last_row(capsys):
    """Return its status, steps and score."""
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    return [cell.strip() for cell in lines[-1].split("|")[2:5]]


def edit_script(old, new):
    SCRIPT.write_text(SCRIPT.read_text().replace(old, new))


def test_repeat_runs_only_failed_or_changed_runs(capsys):
    Path("fail-2").touch()
    assert run_sweep(seeds=(1, 2)) == 1
    output = capsys.readouterr().out
    assert "1 finished, 1 failed." in output and "(exit code 1): error: injected failure" in output
    assert "take 0.5 MB" in output
    Path("fail-2").unlink()
    assert (run_sweep(seeds=(1, 2)), count_launches()) == (0, [1, 2])
    assert (run_sweep(seeds=(1, 2)), count_launches()) == (0, [1, 2])
    assert (run_sweep("--name", "$(x) 'y'", "--bonus", "5"), count_launches()) == (0, [2, 2])
    assert read_json(FIRST_RUN / "config.json")["args"]["name"] == "$(x) 'y'"
    assert read_last_row(capsys) == ["finished", "100", "6.0"]
    assert (run_sweep(), read_last_row(capsys)) == (0, ["finished", "100", "1.0"])  # the stored --bonus is reset


def test_changes_outside_sweep_are_detected(capsys):
    run_sweep()
    command = [sys.executable, SCRIPT, "--run-dir", FIRST_RUN, "--total-timesteps", "2006", "--bonus", "5"]
    subprocess.run(command, check=True)
    assert (run_sweep(), read_last_row(capsys)) == (0, ["finished, more steps", "2,006", "1.0"])
    (FIRST_RUN / "evaluation.json").unlink()
    assert plan_runs(make_args(), [])[0].get_status() == "interrupted"
    (FIRST_RUN / "config.json").write_text("{")
    assert (run_sweep(), read_last_row(capsys)[::2]) == (1, ["damaged", ""])


def test_reset_flags_restore_defaults_of_every_type():
    (run,) = plan_runs(make_args(), ["--gamma=0.5"])
    run.parsed_args = {"gamma": 0.5, "double": False, "sizes": [4, 8], "limit": None, "kwargs": {"n": 3}, "new": 1}
    run.parsed_args |= {"run_dir": None, "num_envs": 8, "clip_rewards": False}
    FIRST_RUN.mkdir(parents=True)
    stored_args = {"gamma": 0, "double": True, "sizes": [1], "limit": 2, "kwargs": {}, "run_dir": "x", "num_envs": 32}
    stored_args["clip_rewards"] = True  # as in every run of 0.2.0
    (FIRST_RUN / "config.json").write_text(json.dumps({"args": stored_args}))
    expected = ["--no-double", "--sizes", "4", "8", "--limit=None", "--kwargs", "n", "3"]
    assert run.get_reset_flags() == expected  # 32 envs may be the default of a node with a GPU
    field_types = {"double": bool, "sizes": list[int], "limit": int | None, "kwargs": dict[str, int]}
    args_class = make_dataclass("Args", field_types.items())
    defaults = args_class(True, [1], 2, {})
    assert tyro.cli(args_class, default=defaults, args=expected) == args_class(False, [4, 8], None, {"n": 3})
    run.update_state_file(command=["script.py", "--num-envs", "32"])
    run.save_command(run.command)
    assert run.get_reset_flags() == [*expected, "--num-envs=8"]


def test_changed_script_never_gets_old_scores(capsys):
    run_sweep()
    edit_script("LOSS = 1", "LOSS = 1  # a comment")
    assert (run_sweep(), count_launches()) == (0, [1])
    edit_script("LOSS = 1", "LOSS = 2")
    files = {path: path.read_bytes() for path in Path("out").glob("*/*")}
    for flags in [], ["--bonus", "1"]:
        with pytest.raises(SystemExit, match=r"the source of my script\.py .* has changed"):
            run_sweep(*flags, seeds=(1, 2))
    assert {path: path.read_bytes() for path in Path("out").glob("*/*")} == files
    assert run_sweep("--total-timesteps", "200") == 0
    assert read_last_row(capsys) == ["finished, mixed code", "200", "1.0"]


def test_changed_module_never_gets_old_scores(monkeypatch):
    for directory in "scripts", "library":
        Path(directory).mkdir()
        Path(directory, f"in_{directory}.py").write_text("REWARD = 1")
    for file in SCRIPT, *MODULE_STUBS:
        shutil.move(file, "scripts")
    monkeypatch.setenv("PYTHONPATH", "library", prepend=os.pathsep)
    changes = {"scripts": (f"scripts/{SCRIPT}",), "env_ids": ("in_scripts:A-v0", "in_library:A-v0")}
    assert run_sweep(**changes) == 0
    Path("scripts/in_scripts.py").write_text("REWARD = 1  # a comment")
    assert (run_sweep(**changes), count_launches()) == (0, [1, 1])
    Path("library/in_library.py").write_text("REWARD = 100")
    with pytest.raises(SystemExit, match=r"has changed since it trained \S+in_library\S+ Nothing"):
        run_sweep(**changes)


def read_trained_sources():
    return [path.read_text() for path in sorted(Path("out").glob("*/0.py"))]


def test_sweep_is_completed_with_its_snapshot(capsys):
    Path("scripts").mkdir()
    Path("scripts/my_envs.py").write_text("REWARD = 1")
    script = SCRIPT.move_into("scripts")
    for file in MODULE_STUBS:
        shutil.move(file, "scripts")
    original = script.read_text()
    changes = {"scripts": (str(script),), "env_ids": ("my_envs:A-v0",), "seeds": (1, 2, 3)}
    Path("fail-2").touch()
    assert run_sweep("--bonus", "5", **changes | {"seeds": (1, 2)}) == 1
    Path("fail-2").unlink()

    script.write_text(original.replace("LOSS = 1", "LOSS = 2"))
    with pytest.raises(SystemExit, match=r"has changed .* add --use-snapshots"):
        run_sweep("--bonus", "5", **changes)
    script.write_text("raise SystemExit('the current file must not run')")
    assert run_sweep("--bonus", "5", use_snapshots=True, **changes) == 0
    assert read_last_row(capsys) == ["finished", "100", "8.0"]
    assert (count_launches(), read_trained_sources()) == ([1, 2, 1], [original] * 3)

    Path("scripts/my_envs.py").write_text("REWARD = 100")
    with pytest.raises(SystemExit, match=r"has changed .* to train the new source\.$"):
        run_sweep("--bonus", "5", use_snapshots=True, **changes)


def test_snapshot_is_last_trained_version_and_must_be_unique(capsys):
    args = make_args(seeds=(1, 2), use_snapshots=True)
    with pytest.raises(SystemExit, match=r"no run of this command in \S+out has a snapshot"):
        plan_runs(args, [])

    FIRST_RUN.parent.mkdir()
    write_native_run(1, 0, sources=[(0, "a"), (40, "b"), (100, "c")]).rename(FIRST_RUN)
    other_script = SCRIPT.copy("other.py")
    runs = plan_runs(replace(args, scripts=(str(SCRIPT), str(other_script))), [])
    assert [run.executed_file.read_text() for run in runs] == ["b", "b", *[SCRIPT.read_text()] * 2]
    assert capsys.readouterr().err == "No run of other.py has a snapshot, so its runs use the current file.\n"

    write_native_run(2, 0, sources=[(0, "a")]).rename("out/A_B__my_script__2")
    with pytest.raises(SystemExit, match=r"different source, as in \S+1.code-1.script.py and \S+2.script.py"):
        plan_runs(args, [])


def test_error_message_is_extracted_from_tyro_box(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    monkeypatch.setenv("COLUMNS", "60")
    SCRIPT.write_text(
        "import tyro\ndef main(env_id: str, seed: int, run_dir: str, bonus: int = 0): ...\ntyro.cli(main)"
    )
    FIRST_RUN.mkdir(parents=True)
    for flag, expected in [
        ("--bonsu", "Unrecognized options: --bonsu"),
        ("--bonus=x", "Error parsing --bonus: invalid literal for int() with base 10: 'x'"),
    ]:
        (run,) = plan_runs(make_args(), [flag])
        run.save_exit_code(run.start_process({}).wait())
        assert sweep.format_summary([run]).endswith(f"output.log (exit code 2): {expected}")


def test_run_without_replay_or_snapshot_keeps_its_score(capsys):
    Path("fail-2").touch()
    (unfinished_replay := Path("out/A_B__my_script__2/checkpoint-1.replay")).parent.mkdir(parents=True)
    unfinished_replay.touch()
    run_sweep(seeds=(1, 2), drop_replays=True)
    assert list(Path("out").glob("*/*.replay")) == [unfinished_replay]
    (FIRST_RUN / "0.py").unlink()
    assert (run_sweep(), read_last_row(capsys)) == (0, ["finished, unknown code", "100", "1.0"])
    assert (run_sweep("--total-timesteps", "200"), read_last_row(capsys)) == (
        1,
        ["refused, unknown code", "100", "1.0"],
    )


def test_script_without_config_is_judged_by_exit_code(capsys):
    SCRIPT.write_text("LOSS = 1")
    assert (run_sweep(), read_last_row(capsys)) == (0, ["finished", "", ""])
    edit_script("1", "2")
    with pytest.raises(SystemExit, match="has changed"):
        run_sweep()


def test_grid_expands_to_every_combination():
    grid = "learning_rate=1e-4,3e-4", "double=true,false", "sizes=4 4"
    runs = plan_runs(make_args(grid=grid, scripts=(f"{SCRIPT} --n-step 3 --exp-name '../n 3'",)), ["--x"])
    assert [run.run_dir for run in runs] == [
        Path(f"out/A_B__.._n_3_learning-rate_{rate}_{double}_sizes_4_4__1").resolve()
        for rate in ("1e-4", "3e-4")
        for double in ("double", "no-double")
    ]
    assert runs[1].command[1:] == [
        *("--x", "--n-step", "3", "--exp-name", "../n 3", "--learning-rate", "1e-4", "--no-double"),
        *("--sizes", "4", "4", "--env-id", "A/B", "--seed", "1"),
    ]


def test_repeated_list_flags_accumulate():
    command = "--grid a=1,2 --scripts x --env-ids A --seeds 1 --grid=b=3,4 --sbatch k v --env_ids B --sbatch l w"
    expected = Args(("x",), ("A", "B"), (1,), ("a=1,2", "b=3,4"), sbatch={"k": "v", "l": "w"})
    assert parse_arguments(Args, command.split(), None) == expected


def test_suite_expands_to_games_with_one_protocol():
    flags = [run.flags for run in plan_runs(make_args(env_ids=("atari100k", "ALE/Pong-v5")), [])]
    assert (len(flags), flags[0], flags[-1]) == (27, ["--env-id", "AlienNoFrameskip-v4"], ["--env-id", "ALE/Pong-v5"])
    flags = [run.flags for run in plan_runs(make_args(env_ids=("atari57",)), []) if not run.flags[-1].endswith("v4")]
    assert flags == [["--sticky-actions", "0", "--env-id", "ALE/Surround-v5"]]
    runs = plan_runs(make_args(env_ids=("atari57",)), ["--sticky-actions", "0.25"])
    assert {tuple(run.flags[:-2]) for run in runs} == {("--sticky-actions", "0.25")}


def test_each_gpu_gets_one_run_at_a_time(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    run_sweep(seeds=(1, 2, 3))
    evaluations = [read_json(path) for path in Path("out").glob("*/evaluation.json")]
    assert {tuple(evaluation["environment"]) for evaluation in evaluations} == {("3", "4"), ("3", "6")}
    for gpu in "46":
        intervals = sorted(evaluation["times"] for evaluation in evaluations if evaluation["environment"][1] == gpu)
        times = [time for interval in intervals for time in interval]
        assert times == sorted(times)


def plan_cuda_runs(cuda_values):
    runs = plan_runs(make_args(seeds=tuple(range(len(cuda_values)))), [])
    for run, cuda in zip(runs, cuda_values, strict=True):
        run.parsed_args = {"cuda": cuda}
    return runs


@pytest.mark.parametrize(
    ("jobs", "cuda_values", "expected"),  # for each queue: its runs, its concurrent jobs and the threads of each
    [
        (2, [False], [(1, 2, 16)]),
        (2, [False, False], [(2, 2, 16)]),
        (None, [False], [(1, 16, 2)]),
        (None, [False] * 6, [(6, 16, 2)]),
        (None, [True] * 6, [(6, 1, 32), (0, 8, 2)]),
        (None, [True, False, False], [(1, 1, 16), (2, 8, 2)]),
    ],
)
def test_cpu_runs_have_fixed_thread_count_and_do_not_wait_for_gpu(jobs, cuda_values, expected):
    queues = create_queues(make_args(jobs=jobs), Machine(cores=32, gpus=1), plan_cuda_runs(cuda_values))
    assert [(len(queue.pending_runs), queue.max_jobs, queue.thread_count) for queue in queues] == expected


def test_slurm_requests_gpus_only_for_runs_that_use_them(monkeypatch):
    arrays = {}
    monkeypatch.setattr(slurm, "submit_array", lambda _, runs, gpus: arrays.update({gpus: len(runs)}))
    slurm.submit_runs(make_args(gpus=2), plan_cuda_runs([False, True, False]))
    assert arrays == {0: 2, 2: 1}


def test_slurm_array_requests_given_resources(monkeypatch):
    monkeypatch.setattr("submitit.SlurmExecutor", make_executor := Mock())
    executor = make_executor.return_value
    executor.map_array.return_value = [Mock(job_id="7_0")]
    FIRST_RUN.mkdir(parents=True)
    args = make_args(minutes=30, jobs=5, cpus=6, memory_gb=20, sbatch={"partition": "gpu"})
    slurm.submit_array(args, plan_runs(args, []), gpu_count=2)

    parameters = {
        name: value for call in executor.update_parameters.call_args_list for name, value in call.kwargs.items()
    }
    expected = {"time": 30, "array_parallelism": 5, "cpus_per_task": 6, "gpus_per_node": 2, "mem": "20G"}
    assert parameters.items() >= expected.items() and parameters["additional_parameters"] == {"partition": "gpu"}
    assert read_json(FIRST_RUN / "sweep.json")["job"] == "7_0"


def test_progress_is_read_from_events_and_config():
    (run,) = plan_runs(make_args(), [])
    run.parsed_args = {"total_timesteps": 200}
    write_events(FIRST_RUN, [(RETURN, step, 0) for step in range(51)])
    assert progress.get_progress(run) == 0.25
    (FIRST_RUN / "config.json").write_text('{"step": 100}')
    assert progress.get_progress(run) == 0.5


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        ([], {"scripts": ("cartpole_ddqn.py",)}, "neither a file nor one of the installed scripts: cartpole_ddqn,"),
        ([], {"scripts": (f"{SCRIPT} --name 'x",)}, "no closing quotation"),
        ([], {"seeds": (1, 1)}, "two runs would use the directory"),
        ([], {"jobs": 0}, "--jobs"),
        (["--seed=4"], {}, "use --env-ids, --seeds"),
        ([], {"grid": ("env_id=A,B",)}, "use --env-ids, --seeds"),
        ([], {"grid": ("bonus",)}, "NAME=VALUE,VALUE"),
        ([], {"grid": ("bonus=1,", "2")}, "NAME=VALUE,VALUE"),
        (["--bonus=1"], {"grid": ("bonus=1,2",)}, "--grid varies --bonus"),
        ([], {"grid": ("name=" + "x" * 300,)}, "too long"),
        (
            [],
            {"grid": tuple(f"{name}=0,1,2,3,4,5,6,7,8,9" for name in "abcdef")},
            "1,000,000 runs; the limit is 10,000",
        ),
        ([], {"grid": ("bonus=1,-1",)}, "--bonus must be at least 0"),
        (["--bonsu", "1"], {}, "--bonsu"),
    ],
)
def test_invalid_command_is_rejected_before_any_run(flags, changes, message, capfd):
    with pytest.raises(SystemExit) as error:
        run_sweep(*flags, **changes)
    assert message in capfd.readouterr().err + error.value.code
    assert not Path("out").exists()


def test_sweep_does_not_import_torch():
    probe = "import sys, dqn_tools.sweep.command; print({'torch', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "set()"


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_signal_stops_active_run_and_starts_no_other(name, monkeypatch, capsys):
    Path("block-1").touch()
    number = signal.Signals[name]

    def send_signal(_):
        wait_until(lambda: count_launches() == [1])
        signal.raise_signal(number)
        return 0

    monkeypatch.setattr(progress, "get_progress", send_signal)
    assert run_sweep(seeds=(1, 2), jobs=1) == 128 + number
    assert "1 interrupted, 1 not started." in capsys.readouterr().out


def test_sweep_waits_for_run_that_outlived_earlier_sweep(monkeypatch, capsys):
    Path("block-1").touch()
    (run,) = plan_runs(make_args(), [])
    FIRST_RUN.mkdir(parents=True)
    with run.start_process({}):
        wait_until(lambda: count_launches() == [1])
        assert run.get_status() == "running"
        monkeypatch.setattr(progress, "get_progress", lambda _: Path("block-1").unlink(missing_ok=True) or 0)
        assert (run_sweep(), read_last_row(capsys)) == (0, ["finished", "100", "1.0"])
    assert len(read_json(FIRST_RUN / "config.json")["code"]) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
def test_slurm_job_is_requeued_and_never_submitted_twice(monkeypatch, tmp_path):
    for name, body in SLURM_STUBS.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    Path("block-2").touch()
    with start_sweep("--slurm", "--seeds", "1", "2") as process:
        wait_until(lambda: count_launches() == [1, 1] and len(list(Path().glob("queued-*.*"))) == 1)
        process.terminate()
        assert "Jobs still queued or running: 1." in process.stdout.read()
    assert process.returncode == 128 + signal.SIGTERM
    run_dir = Path("out/A_B__my_script__2")
    job = read_json(run_dir / "sweep.json")["job"]
    os.kill(int(Path(f"pid-{job}").read_text()), signal.SIGUSR2)  # the warning before the time limit
    wait_until(lambda: count_launches() == [1, 2])

    # Preemption: the script gets SIGTERM, and the job stays in the queue, to be restarted later.
    (pending := Path(f"queued-{job}.pending")).touch()
    os.kill(int((run_dir / "pid").read_text()), signal.SIGTERM)
    wait_until(lambda: list(Path().glob("queued-*.*")) == [pending])
    assert read_json(run_dir / "sweep.json")["exit_code"] == 143

    def restart_job(_):
        if pending.exists():
            Path("block-2").unlink()
            subprocess.run(["scontrol", "requeue", job], check=True)
            pending.unlink()
        return 0

    monkeypatch.setattr(progress, "get_progress", restart_job)
    monkeypatch.setattr(slurm, "POLL_SECONDS", 1)
    assert (run_sweep(slurm=True, seeds=(1, 2)), count_launches()) == (0, [1, 3])
    assert len(list(Path().glob("script-*"))) == 2
    assert read_json(run_dir / "evaluation.json")["environment"][0] == "4"
