"""The memory that a million transitions of a random policy take in dqn_replay."""

import tempfile
import time
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import tyro
from common import generate_random_steps, print_table, record_random_steps
from replay_timing import get_resident_bytes
from tqdm import tqdm

from dqn_replay import ReplayBuffer
from dqn_tools.console import exit_with_error
from dqn_tools.human_scores import ENV_IDS


@dataclass
class Args:
    fill: str | None = None  # fill and wrap a buffer with this env id; None: extrapolate each of --env-ids
    capacity: int = 1_000_000  # with --fill
    turns: int = 5  # with --fill, how many times the capacity to add
    env_ids: tuple[str, ...] = tuple(ENV_IDS)  # without --fill; the default is the 57 games
    steps: int = 10_000  # without --fill, the steps of each game to extrapolate from


def estimate_gigabytes(env_id: str, steps: int) -> float:
    replay = ReplayBuffer(1_000_000, stack=4, num_envs=2)
    for step in generate_random_steps(env_id, 2, steps // 2):
        replay.add(*step)
    return replay.nbytes / steps / 1000


def print_estimates(env_ids: tuple[str, ...], steps: int) -> None:
    sizes = {name: estimate_gigabytes(name, steps) for name in tqdm(env_ids, unit="game", leave=False)}
    print_table([["Game", "GB"], *([name, f"{sizes[name]:.2f}"] for name in sorted(sizes, key=sizes.__getitem__))])
    print(f"\nMedian of {len(sizes)} games: {np.median(list(sizes.values())):.2f} GB. Uncompressed: 7.06 GB.")


def measure_filled_buffer(env_id: str, capacity: int, turns: int) -> None:
    steps = cycle(record_random_steps(env_id, 8, min(capacity, 50_000)))  # repetition does not improve the compression
    before = get_resident_bytes()
    replay = ReplayBuffer(capacity, stack=4, num_envs=8)
    rows = [["Steps", "resident GB", "nbytes, GB"]]
    for added in range(capacity // 2, turns * capacity + 1, capacity // 2):
        for step in islice(steps, capacity // 2 // 8):
            replay.add(*step)
        rows.append([f"{added:,}", f"{(get_resident_bytes() - before) / 1e9:.3f}", f"{replay.nbytes / 1e9:.3f}"])
    print_table(rows)
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        replay.save(path := Path(directory, "replay"))
        saved, resident = time.perf_counter(), (get_resident_bytes() - before) / 1e9
        ReplayBuffer.load(path)
        print(f"\nSaved {path.stat().st_size / 1e9:.2f} GB in {saved - start:.1f} s, with {resident:.3f} GB resident.")
        print(f"Loaded it in {time.perf_counter() - saved:.1f} s.")


def main(args: Args) -> None:
    if args.capacity < 100 or args.turns < 1 or args.steps < 2 or not args.env_ids:
        exit_with_error("expected --capacity >= 100, --turns >= 1, --steps >= 2, and non-empty --env-ids")
    if args.fill:
        measure_filled_buffer(args.fill, args.capacity, args.turns)
    else:
        print_estimates(args.env_ids, args.steps)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
