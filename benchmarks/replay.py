"""Memory and speed of dqn_replay, Tianshou, cpprb and Stable-Baselines3, on frames of Atari games.

Each buffer is filled and then timed in its own process. Baselines that can store either single frames or full stacks
run both ways, and each ratio is to the best baseline in that column. A baseline that would not fit in memory gets a
smaller capacity, which does not slow it. The baselines do not compress, so they run on the first game only.

A recording of a random policy is repeated to fill dqn_replay. It compresses each frame against a recent keyframe, so
the repetition saves neither memory nor time.
"""

import pickle
import subprocess
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import psutil
import replay_timing
import tyro
from common import print_system_info, print_table, record_random_steps
from replay_baselines import BASELINES, DQN_REPLAY_VARIANTS, ENVIRONMENTS, FRAMES_PER_TRANSITION, Recording
from tqdm import tqdm

from dqn_tools.console import exit_with_error, require_extra

Results = dict[str, dict[str, float]]  # buffer -> column -> value


@dataclass
class Args:
    env_ids: tuple[str, ...] = ("BreakoutNoFrameskip-v4", "MsPacmanNoFrameskip-v4")  # the games whose frames are stored
    capacity: int = 1_000_000  # transitions per buffer; the baselines take 7 to 57 kB for each
    recorded: int = 40_000  # transitions of each game to record, at 7 kB each
    num_envs: int = 8  # transitions per add
    baselines: tuple[str, ...] = tuple(BASELINES)  # the buffers to compare with
    chart: Path = Path("replay-benchmark.png")  # output path of the chart


def get_max_capacity(name: str, capacity: int) -> int:
    """Divides `capacity` by 10 until the buffer fits in the available memory."""
    while capacity * FRAMES_PER_TRANSITION.get(name, 1) * 84 * 84 > 0.8 * psutil.virtual_memory().available:
        capacity //= 10
    return capacity


def measure_buffer(name: str, alpha: float, recording: Recording, args: Args) -> dict[str, float]:
    python = [sys.executable]
    if environment := ENVIRONMENTS.get(name.partition(",")[0]):
        python += f"-m uv run --quiet --no-project --isolated --with psutil {environment}".split()
    job = pickle.dumps((name, alpha, recording, get_max_capacity(name, args.capacity), args.num_envs))
    process = subprocess.run([*python, replay_timing.__file__], input=job, stdout=subprocess.PIPE)
    if process.returncode:
        exit_with_error(f"{name} could not be timed")
    return pickle.loads(process.stdout)


def get_measured_columns(results: Results) -> list[str]:
    return [column for column in next(iter(results.values())) if column != "transitions"]


def print_results(title: str, results: Results) -> None:
    columns = get_measured_columns(results)
    baselines = [row for name, row in results.items() if name in BASELINES]
    rows = [[title, "transitions", *columns]]
    for name, row in results.items():
        cells = [f"{row[column]:,.{int(row[column] < 100)}f}" for column in columns]
        if baselines and name not in BASELINES:
            for index, column in enumerate(columns):
                best = min(baseline[column] for baseline in baselines)
                cells[index] += f" ({best / max(row[column], 0.001):.1f}x)"  # a tiny buffer may add no resident page
        rows.append([name, f"{row['transitions']:,}", *cells])
    print_table(rows)


def plot_results(tables: dict[str, Results], args: Args) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(16, 6.5), layout="constrained")
    figure.suptitle(f"{args.capacity:,} transitions unless marked, {args.num_envs} per add (shorter is better)")
    for axes, (title, results) in zip(figure.subplots(2, 6, sharey="row"), tables.items(), strict=True):
        columns = get_measured_columns(results)
        labels = [
            name if row["transitions"] == args.capacity else f"{name} ({row['transitions']:,})"
            for name, row in results.items()
        ]
        for axis, column in zip(axes, columns, strict=False):
            values = [row[column] for row in results.values()]
            bars = axis.barh(labels, values, color=["0.7" if name in BASELINES else "C0" for name in results])
            axis.bar_label(bars, [f"{value:,.{int(value < 100)}f}" for value in values], padding=2)
            axis.set(title=column, xticks=[], xlim=(0, 1.35 * max(values) or 1))
            axis.spines[["top", "right", "bottom"]].set_visible(False)
        for axis in axes[len(columns) :]:
            axis.set_axis_off()
        axes[0].set_ylabel(title, weight="bold")
        axes[0].invert_yaxis()
    figure.savefig(args.chart, dpi=110)


def main(args: Args) -> None:
    require_extra("bench", "stable_baselines3", "uv")
    if not 1 <= args.num_envs <= 64:
        exit_with_error(f"--num-envs must be between 1 and 64, got {args.num_envs}")
    if not args.env_ids:
        exit_with_error("--env-ids must name at least one game")
    if not set(args.baselines) <= BASELINES.keys():
        exit_with_error(f"--baselines must be among {list(BASELINES)}, got {list(args.baselines)}")
    if args.capacity < 10_000:
        exit_with_error(f"--capacity must be at least 10000, got {args.capacity}")
    if args.recorded < 1000:
        exit_with_error(f"--recorded must be at least 1000, got {args.recorded}")
    if not args.chart.parent.is_dir() or args.chart.suffix not in (".png", ".svg", ".pdf"):
        exit_with_error(f"--chart must be a .png, .svg or .pdf file in an existing directory, got {str(args.chart)!r}")
    recordings = {
        env_id.removesuffix("NoFrameskip-v4"): Recording.from_steps(
            record_random_steps(env_id, args.num_envs, args.recorded)
        )
        for env_id in args.env_ids
    }
    print_system_info("onefile-dqn", "stable-baselines3", "numpy")
    print(*(f"{name}: uv run {environment}" for name, environment in ENVIRONMENTS.items()), sep="\n")

    tables: dict[str, Results] = {"Uniform": {}, "Prioritized": {}}
    candidates = [
        (f"{name}, {game}", name, recording) for game, recording in recordings.items() for name in DQN_REPLAY_VARIANTS
    ]
    candidates += [(name, name, next(iter(recordings.values()))) for name in args.baselines]
    jobs = list(product(zip(tables, (0, 0.6), strict=True), candidates))
    for (title, alpha), (label, name, recording) in tqdm(jobs, unit="buffer", leave=False):
        if row := measure_buffer(name, alpha, recording, args):
            tables[title][label] = row
    for title, results in tables.items():
        print_results(title, results)
    plot_results(tables, args)
    print(f"\nIn parentheses: the best baseline's value divided by dqn_replay's. The chart is in {args.chart}")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
