"""Train every combination of scripts, flags, env ids and seeds, on this machine or on SLURM.

Flags after -- are passed to every run. Repeating a command resumes unfinished runs and skips finished ones.

    dqn-sweep --scripts dqn_atari double_dqn_atari --env-ids PongNoFrameskip-v4 --grid n-step=1,3 -- --gamma 0.98
"""

import math
import shutil
import signal
import sys
from collections import Counter

from dqn_tools.console import exit_with_error, format_markdown_table, parse_arguments, require_extra, run_command
from dqn_tools.runs.metadata import find_replay_files
from dqn_tools.runs.source_hashes import UNKNOWN
from dqn_tools.sweep.local import run_locally
from dqn_tools.sweep.plan import Args, plan_runs, validate_runs
from dqn_tools.sweep.run import STATE_FILE, STOP_SIGNALS, Run
from dqn_tools.sweep.slurm import run_on_slurm


def validate_args(args: Args) -> None:
    if not (args.scripts and args.env_ids and args.seeds):
        exit_with_error("--scripts, --env-ids and --seeds each need at least one value")
    counts = [count for count in (args.jobs, args.cores, args.cpus, args.memory_gb) if count is not None]
    if min(counts) < 1 or args.gpus < 0:
        exit_with_error("--jobs, --cores, --cpus and --memory-gb must be at least 1, and --gpus at least 0")
    if args.minutes < 3:
        exit_with_error("--minutes must be at least 3, since a job is signaled up to 150 seconds before its limit")
    if args.slurm:
        require_extra("slurm", "submitit")
        if not shutil.which("sbatch"):
            exit_with_error("--slurm needs SLURM, but sbatch is not on the PATH")


def format_source_status(run: Run) -> str:
    versions = run.get_source_hashes()
    if len(versions) > 1:
        return ", mixed code"
    if versions and UNKNOWN in versions[0].values():
        return ", unknown code"
    return ", other code" if versions and run.has_source_changed(versions[0]) else ""


def format_summary(runs: list[Run]) -> str:
    rows = [["Run", "status", "steps", "score", "replay, MB"]]
    errors, status_counts, replay_megabytes = [], Counter[str](), 0.0
    for run in runs:
        status, metadata, evaluation = run.get_status(), run.read_metadata(), run.read_json("evaluation.json")
        steps = metadata.steps if metadata else evaluation.get("step")
        score = evaluation.get("mean_return") if status in ("finished", "refused") else None
        megabytes = sum(path.stat().st_size for path in find_replay_files(run.run_dir)) / 1e6
        cells = "" if steps is None else f"{steps:,}", "" if score is None else f"{score:.1f}", f"{megabytes:,.0f}"
        state = run.read_json(STATE_FILE)
        has_extra_steps = status == "finished" and (steps or 0) > (state.get("requested_steps") or math.inf)
        rows.append([run.run_dir.name, status + ", more steps" * has_extra_steps + format_source_status(run), *cells])
        status_counts[status] += 1
        replay_megabytes += megabytes if status == "finished" else 0
        if status in ("failed", "refused", "damaged") and (exit_code := state.get("exit_code")):
            errors.append(f"{run.run_dir / 'output.log'} (exit code {exit_code}): {run.read_error_message()}")
    totals = ", ".join(f"{count} {status}" for status, count in status_counts.items())
    lines = [format_markdown_table(rows), "", f"{totals}."]
    if status_counts["refused"]:
        lines.append("A refused run is unchanged: its steps and score are those of an earlier command.")
    if replay_megabytes:
        lines.append(f"Finished runs' replay files take {replay_megabytes:,.1f} MB; --drop-replays deletes them.")
    return "\n".join([*lines, *errors])


def is_up_to_date(run: Run) -> bool:
    return run.get_status() == "finished" and not run.has_source_changed(run.get_last_source_hashes())


def main(args: Args, common_flags: list[str]) -> int:
    validate_args(args)
    runs, stop_signals = plan_runs(args, common_flags), list[int]()
    pending_runs, finished_runs_with_modules = [], []
    for run in runs:
        stored_hashes = run.get_last_source_hashes()
        if run.get_status() != "finished" or run.has_source_changed(stored_hashes):
            pending_runs.append(run)
        elif len(stored_hashes) > 1:  # only the preflight can locate the modules
            finished_runs_with_modules.append(run)
    machine = validate_runs([*pending_runs, *finished_runs_with_modules])
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(number, lambda received, _: stop_signals.append(received))
    for run in runs:
        run.run_dir.mkdir(parents=True, exist_ok=True)
        run.delete_replay_files()
    if pending_runs:
        from dqn_tools.sweep.progress import show_progress  # slow to import, because of NumPy and TensorBoard

        if args.slurm:
            polls = run_on_slurm(args, pending_runs, stop_signals)
        else:
            polls = run_locally(args, machine, pending_runs, stop_signals)
        show_progress(polls, len(runs), len(runs) - len(pending_runs))
    print(format_summary(runs))
    return 128 + stop_signals[0] if stop_signals else int(not all(map(is_up_to_date, pending_runs)))


def cli() -> None:
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    run_command(lambda: main(parse_arguments(Args, sys.argv[1:end], __doc__), sys.argv[end + 1 :]))
