"""The progress bar of a sweep."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from tqdm import tqdm

from dqn_tools.runs.event_files import EVENT_FILES, read_last_events
from dqn_tools.sweep.run import Run


def get_progress(run: Run) -> float:
    """Return the fraction of its steps that a run has logged or checkpointed."""
    steps = [run.read_json("config.json").get("step", 0)]
    for path in sorted(run.run_dir.glob(EVENT_FILES))[-1:]:
        with suppress(OSError):
            steps += [event.step for event in read_last_events(path, byte_count=512)]
    return min(max(steps) / run.requested_steps, 1) if run.requested_steps else 0


def show_progress(polls: Iterator[list[Run]], run_count: int, finished_count: int) -> None:
    """Consume `polls`, which yields the active runs."""
    bar_format, interval = "{percentage:3.0f}%|{bar}| {elapsed}{postfix}", 1 if sys.stderr.isatty() else 60
    previous_runs: list[Run] = []
    next_update = 0.0
    with tqdm(total=run_count, bar_format=bar_format, mininterval=0, miniters=0, leave=False) as bar:
        for active_runs in polls:
            active_dirs = {run.run_dir for run in active_runs}
            ended_runs = [run for run in previous_runs if run.run_dir not in active_dirs]
            finished_count += sum(run.get_status() == "finished" for run in ended_runs)
            previous_runs = active_runs
            if time.monotonic() >= next_update:
                next_update = time.monotonic() + interval
                bar.set_postfix_str(f"{finished_count} of {run_count} runs finished, {len(active_runs)} active", False)
                bar.update(finished_count + sum(map(get_progress, active_runs)) - bar.n)
