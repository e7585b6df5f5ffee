"""With --use-snapshots, a sweep runs the copy of each script that its own runs have stored."""

from dqn_tools.console import exit_with_error, print_warning
from dqn_tools.runs.source_hashes import SCRIPT, hash_script
from dqn_tools.sweep.run import Run


def assign_snapshots(runs: list[Run]) -> None:
    """Give every run of a script the version that last trained that script's runs."""
    scripts_without_snapshot = []
    for script in dict.fromkeys(run.script for run in runs):
        script_runs = [run for run in runs if run.script == script]
        snapshots = {hash_script(path): path for run in script_runs if (path := run.find_snapshot())}
        if len(snapshots) > 1:
            first, second, *_ = snapshots.values()
            exit_with_error(
                f"--use-snapshots: the runs of {script.name} have different source, as in {first} and {second}. "
                "Select the runs of one version with --env-ids and --seeds."
            )
        if not snapshots:
            scripts_without_snapshot.append(script.name)
            continue

        source_hash, snapshot = snapshots.popitem()
        for run in script_runs:
            run.snapshot = snapshot
            run.source_hashes[SCRIPT] = source_hash

    if not any(run.snapshot for run in runs):
        exit_with_error(f"--use-snapshots: no run of this command in {runs[0].run_dir.parent} has a snapshot")
    for name in scripts_without_snapshot:
        print_warning(f"No run of {name} has a snapshot, so its runs use the current file.")
