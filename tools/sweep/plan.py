"""Expands a sweep's command into its runs, and rejects an invalid one before any run starts."""

import json
import math
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain, pairwise, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dqn_tools.console import exit_with_error
from dqn_tools.human_scores import SUITES, get_default_sticky_probability
from dqn_tools.runs.source_hashes import SCRIPT, hash_script
from dqn_tools.scripts import find_script
from dqn_tools.sweep.flags import get_flag_names, parse_grid_axis, split_arguments, validate_flag_names
from dqn_tools.sweep.run import STATE_FILE, Run
from dqn_tools.sweep.snapshots import assign_snapshots

MAX_RUNS = 10_000


@dataclass
class Args:
    scripts: tuple[str, ...]  # files or installed names, with any flags of their own: "cartpole_ddqn --no-double"
    env_ids: tuple[str, ...]  # every script is trained on each of these; atari100k and atari57 expand to their games
    seeds: tuple[int, ...] = (1, 2, 3)  # and with each of these
    grid: tuple[str, ...] = ()  # and with each combination of these: learning-rate=1e-4,3e-4 double=true,false
    out: Path = Path("runs/sweep")  # gets a directory for each run
    jobs: int | None = None  # concurrent runs; None: one per GPU, or per two cores for CPU runs; on SLURM, 256
    cores: int | None = None  # divided evenly by --jobs to give each run's thread count; None: all available cores
    drop_replays: bool = False  # delete a run's replay file once it has finished; it then cannot be extended
    use_snapshots: bool = False  # run the copy of each script that the runs in --out have stored, as after an upgrade
    slurm: bool = False  # submit a job array, which needs the slurm extra
    minutes: int = 1440  # SLURM's time limit; a run that reaches it saves a checkpoint and is requeued
    cpus: int = 4  # for each SLURM job
    gpus: int = 1  # for each SLURM job whose run uses a GPU
    memory_gb: int = 12  # for each SLURM job
    sbatch: dict[str, str] = field(default_factory=dict)  # more sbatch options, in pairs: partition gpu account lab


@dataclass
class Machine:
    cores: int = 1
    gpus: int = 0


def plan_runs(args: Args, common_flags: list[str]) -> list[Run]:
    envs = [(env_id, name in SUITES) for name in args.env_ids for env_id in SUITES.get(name, [name])]
    axes = [parse_grid_axis(entry) for entry in args.grid]
    if (run_count := math.prod(map(len, [args.scripts, envs, args.seeds, *axes]))) > MAX_RUNS:
        exit_with_error(f"--scripts, --env-ids, --seeds and --grid give {run_count:,} runs; the limit is {MAX_RUNS:,}")
    grid_points = [list(chain.from_iterable(point)) for point in product(*axes)]
    output_directory, runs = args.out.expanduser().resolve(), []
    for entry in args.scripts:
        name, *rest = re.split(r"\s+(?=--)", entry, maxsplit=1)
        script, script_flags = find_script(name), split_arguments("".join(rest))
        validate_flag_names([*common_flags, *script_flags], args.grid)
        script_hash, exp_name = hash_script(script), dict(pairwise(script_flags)).get("--exp-name")
        for point, (env_id, is_in_suite), seed in product(grid_points, envs, args.seeds):
            parts = [exp_name, *point] if exp_name else [script.stem, *script_flags, *point]
            label = "_".join(part.removeprefix("--") for part in parts)
            run_dir = output_directory / re.sub(r"[^\w.+-]", "_", f"{env_id}__{label}__{seed}")
            flags = [*common_flags, *script_flags, *point]
            if is_in_suite and get_default_sticky_probability(env_id) and "sticky-actions" not in get_flag_names(flags):
                flags += ["--sticky-actions", "0"]  # Surround has only a v5 id
            flags += ["--env-id", env_id]
            runs.append(Run(script, {SCRIPT: script_hash}, flags, seed, run_dir, args.drop_replays))
    validate_directory_names([run.run_dir.name for run in runs])
    if args.use_snapshots:
        assign_snapshots(runs)
    return runs


def validate_directory_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            exit_with_error(f"two runs would use the directory {name}; give each script, env id, seed and value once")
        if len(os.fsencode(name)) > 255:
            exit_with_error(f"the directory name {name} is too long; add --exp-name NAME to the script's own flags")


def run_preflight(run: Run, flag_lists: list[list[str]], module_files: set[str]) -> dict[str, Any]:
    """Validate `flag_lists` with the script of `run`. The subprocess resolves imports as that script will."""
    script = run.executed_file
    environment = os.environ | run.import_environment
    request = json.dumps({"flag_lists": flag_lists, "module_files": sorted(module_files)})
    with TemporaryDirectory() as directory:
        result_path = Path(directory, "result.json")
        command = [sys.executable, "-P", "-m", "dqn_tools.sweep.preflight", str(script), str(result_path)]
        subprocess.run(command, input=request, text=True, env=environment)
        if not result_path.exists():
            exit_with_error(f"{script.name} exited while validating its flags, so no run was started")
        return json.loads(result_path.read_bytes())


def has_steps_left(run: Run) -> bool:
    if metadata := run.read_metadata():
        return not metadata.finished if run.requested_steps is None else run.requested_steps > metadata.steps
    return run.read_json(STATE_FILE).get("command") != run.command


def describe_source_change(stale_runs: list[Run]) -> str:
    run = stale_runs[0]
    message = f"the source of {run.script.name} or of a module that it imports has changed"
    message += f" since it trained {run.run_dir}"
    if len(stale_runs) > 1:
        message += f" and {len(stale_runs) - 1} more"
    message += ". Nothing was modified. Use another --out to train the new source."

    snapshot = run.find_snapshot()
    if snapshot and hash_script(snapshot) != run.source_hashes[SCRIPT]:
        message += " To complete this sweep with its stored copy of the script, add --use-snapshots after dqn-sweep."
    return message


def validate_runs(runs: list[Run]) -> Machine:
    """Reject invalid flags, and changed source with nothing to train. Fills in `parsed_args` and `source_hashes`."""
    by_script: dict[Path, dict[tuple[str, ...], list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        by_script[run.script][tuple(run.flags)].append(run)
    machine = Machine()
    for by_flags in by_script.values():
        script_runs = list(chain.from_iterable(by_flags.values()))
        flag_lists = [min(seeds, key=lambda run: run.seed).command[1:] for seeds in by_flags.values()]
        module_files = {name for run in script_runs for name in run.get_last_source_hashes()} - {SCRIPT}
        result = run_preflight(script_runs[0], flag_lists, module_files)
        machine = Machine(result["cores"], result["gpus"])
        for seeds, parsed_args in zip(by_flags.values(), result["args"], strict=True):
            for run in seeds:
                run.parsed_args = parsed_args
                run.source_hashes |= result["module_hashes"]
    changed = [run for run in runs if run.has_source_changed(run.get_last_source_hashes())]
    if stale := [run for run in changed if not has_steps_left(run)]:
        exit_with_error(describe_source_change(stale))
    return machine
