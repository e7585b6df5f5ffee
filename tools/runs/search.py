"""Finds and reads the runs under the given directories."""

import fnmatch
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from dqn_tools.console import exit_with_error, print_warning
from dqn_tools.runs.event_files import EVENT_FILES, read_last_events
from dqn_tools.runs.logs import RunLog, read_run
from dqn_tools.runs.source_hashes import UNKNOWN

NESTED_DIRECTORIES = {"wandb", "earlier"}  # in a run directory, these hold links to its files and older results


def find_run_directories(root: Path) -> Iterator[Path]:
    """Follow symlinks, and visit each directory once."""
    visited: set[Path] = set()
    for name, subdirectories, files in os.walk(
        root, onerror=lambda e: print_warning(f"Skipped: {e}"), followlinks=True
    ):
        if (directory := Path(name).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(directory)
        if fnmatch.filter(files, EVENT_FILES) or {"config.json", "evaluation.json"} <= set(files):
            subdirectories[:] = set(subdirectories) - NESTED_DIRECTORIES
            yield directory
        else:
            for link in [Path(name, file) for file in files if not Path(name, file).exists()]:
                print_warning(f"Skipped {link}, which is a broken symlink")


def find_runs(roots: Sequence[Path], extra_tags: Sequence[str] = ()) -> list[RunLog]:
    if missing := [root for root in roots if not root.is_dir()]:
        exit_with_error(f"{str(missing[0])!r} is not a directory")
    run_dirs, runs = sorted({run_dir for root in roots for run_dir in find_run_directories(root)}), []
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, 4)) as pool:  # NumPy releases the GIL
        for run_dir, future in [(run_dir, pool.submit(read_run, run_dir, extra_tags)) for run_dir in run_dirs]:
            try:
                run = future.result()
            except (ValueError, KeyError, OSError) as error:
                print_warning(f"Skipped {run_dir}, which cannot be read as a run: {error}")
                continue
            if run.error:
                print_warning(f"Skipped the curves and the training return of {run_dir}: {run.error}")
            if UNKNOWN in run.settings["source"]:
                print_warning(f"{run_dir} is a group of its own: a source snapshot is missing or corrupt")
            if run.curves or run.finished:
                runs.append(run)
            elif not run.error:
                print_warning(f"Skipped {run_dir}, which has logged nothing yet")
    return runs or exit_with_error(f"no run with results in {', '.join(map(str, roots))}")


def validate_tags(tags: Sequence[str], runs: Sequence[RunLog]) -> None:
    if missing := [tag for tag in tags if not any(tag in run.curves for run in runs)]:
        logged = {tag for run in runs for tag in run.curves}
        for path in runs[0].run_dir.glob(EVENT_FILES):
            with suppress(OSError):
                values = [value for event in read_last_events(path, 100_000) for value in event.summary.value]
                logged |= {value.tag for value in values if value.HasField("simple_value")}
        exit_with_error(
            f"--tags: no run has the scalar {missing[0]!r}. Logged tags include {', '.join(sorted(logged))}"
        )
