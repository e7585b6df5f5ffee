"""The time to read large batches from dqn_replay: sequences compared with TorchRL, and transitions by thread count.

Every buffer is filled by repeating one recording of a random policy. TorchRL's SliceSampler runs with cached episode
boundaries, on single frames that are stacked after sampling and on stored stacks. All return contiguous stacks.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
import tyro
from common import print_system_info, print_table, record_random_steps
from replay_baselines import Recording
from replay_timing import time_call_us

from dqn_replay import ReplayBuffer
from dqn_tools.console import exit_with_error, require_extra

NUM_ENVS = 8
STACK = 4
SEQUENCE_COUNT = 32
LENGTHS = 5, 80
Sampler = Callable[[int], Any]  # returns the observations of SEQUENCE_COUNT sequences of that length


@dataclass
class Args:
    env_id: str = "BreakoutNoFrameskip-v4"  # the game whose frames are stored
    capacity: int = 1_000_000  # transitions per buffer; TorchRL stores a tenth as many stacks
    recorded: int = 20_000  # transitions to record
    batch_size: int = 256  # transitions per batch in the second table
    num_threads: int = os.process_cpu_count() or 1  # compared with one thread


def sample_dqn_replay(replay: ReplayBuffer, length: int) -> np.ndarray:
    ids = replay.sample(SEQUENCE_COUNT).ids
    return replay.get_sequences(ids, length, num_threads=torch.get_num_threads()).obs


def make_torchrl_sampler(recording: Recording, capacity: int, stores_stacks: bool) -> Sampler:
    from tensordict import TensorDict
    from torchrl import data

    fields = {name: torch.from_numpy(field.swapaxes(0, 1)).flatten(0, 1) for name, field in recording._asdict().items()}
    ends = fields.pop("first").roll(-1)
    steps = TensorDict(fields, len(ends))
    steps["next", "done"] = ends[:, None]
    if stores_stacks:
        steps["frames"] = torch.stack([fields["frames"].roll(age, 0) for age in reversed(range(STACK))], 1)
    sampler = data.SliceSampler(num_slices=SEQUENCE_COUNT, cache_values=True, truncated_key=None, init_key=None)
    replay = data.ReplayBuffer(storage=data.LazyTensorStorage(capacity), sampler=sampler)
    while len(replay) < capacity:
        replay.extend(steps[: capacity - len(replay)])

    def sample(length: int) -> torch.Tensor:
        slice_length = length + (1 if stores_stacks else STACK)
        frames = replay.sample(SEQUENCE_COUNT * slice_length)["frames"].unflatten(0, (SEQUENCE_COUNT, slice_length))
        return frames if stores_stacks else frames.unfold(1, STACK, 1).movedim(-1, 2).contiguous()

    return sample


def time_sequences(sample: Sampler, thread_counts: list[int]) -> list[float]:
    times = []
    for length in LENGTHS:
        assert tuple(sample(length).shape) == (SEQUENCE_COUNT, length + 1, STACK, 84, 84)
        for thread_count in thread_counts:
            torch.set_num_threads(thread_count)
            times.append(time_call_us(partial(partial, sample, length)))
    return times


def print_sequence_table(replay: ReplayBuffer, recording: Recording, thread_counts: list[int]) -> None:
    times = time_sequences(partial(sample_dqn_replay, replay), thread_counts)
    baseline_times = {
        f"TorchRL, {capacity:,} {'stacks' if stores_stacks else 'frames'}": time_sequences(
            make_torchrl_sampler(recording, capacity, stores_stacks), thread_counts
        )
        for capacity, stores_stacks in [(replay.capacity, False), (replay.capacity // 10, True)]
    }
    best_times = np.min(list(baseline_times.values()), axis=0)
    columns = [f"length {length}, threads {count}" for length in LENGTHS for count in thread_counts]
    cells = [f"{time:,.0f} ({best / time:.1f}x)" for time, best in zip(times, best_times, strict=True)]
    baseline_rows = [[name, *(f"{time:,.0f}" for time in row)] for name, row in baseline_times.items()]
    print_table([["µs per batch", *columns], [f"dqn_replay, {replay.capacity:,} frames", *cells], *baseline_rows])


def print_thread_table(replay: ReplayBuffer, batch_size: int, thread_counts: list[int]) -> None:
    contiguous = replay.sample(batch_size)
    obs, next_obs = torch.empty(2, batch_size, 84, 84, STACK, dtype=torch.uint8).movedim(-1, 2).numpy()
    outputs = {"C-contiguous": contiguous, "channels-last": contiguous._replace(obs=obs, next_obs=next_obs)}
    rows = [[f"µs per sample({batch_size}, out=...)", *(f"threads {count}" for count in thread_counts)]]
    for layout, out in outputs.items():
        calls = [partial(partial, replay.sample, batch_size, out=out, num_threads=count) for count in thread_counts]
        rows.append([layout, *(f"{time_call_us(call):,.0f}" for call in calls)])
    print_table(rows)


def main(args: Args) -> None:
    require_extra("bench", "torchrl")
    for name, minimum in {"capacity": 5000, "recorded": 2000, "batch_size": 1, "num_threads": 1}.items():
        if getattr(args, name) < minimum:
            exit_with_error(f"--{name.replace('_', '-')} must be at least {minimum}, got {getattr(args, name)}")
    if args.capacity * 84 * 84 > 0.8 * psutil.virtual_memory().available:
        exit_with_error(f"--capacity {args.capacity} exceeds the available memory: TorchRL uses 7 kB per transition")
    recording = Recording.from_steps(record_random_steps(args.env_id, NUM_ENVS, args.recorded))
    print_system_info("onefile-dqn", "torchrl", "torch")
    replay = ReplayBuffer(args.capacity, stack=STACK, num_envs=NUM_ENVS, seed=1)
    recording.fill_buffer(replay, args.capacity // NUM_ENVS)
    thread_counts = sorted({1, args.num_threads})
    print_thread_table(replay, args.batch_size, thread_counts)
    print_sequence_table(replay, recording, thread_counts)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
