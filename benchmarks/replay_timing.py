"""Fills and times one buffer for replay.py, which runs this file with pickles on standard input and output.

It and replay_baselines.py must run in each of that file's ENVIRONMENTS, where this project is not installed.
"""

import pickle
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import psutil
from replay_baselines import BASELINES, DQN_REPLAY_VARIANTS, Recording

ROUND_COUNT = 9
ROUND_SECONDS = 0.05


def get_resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def time_call_us(prepare: Callable[[], Callable[[], Any]]) -> float:
    """The median over the rounds of the mean time of a call, excluding its preparation."""
    means = []
    for _ in range(ROUND_COUNT):
        times: list[float] = []
        deadline = time.perf_counter() + ROUND_SECONDS
        while not times or time.perf_counter() < deadline:
            call, start = prepare(), time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        means.append(np.mean(times))
    return float(np.median(means)) * 1e6


def measure_buffer(name: str, alpha: float, recording: Recording, capacity: int, num_envs: int) -> dict[str, float]:
    make = (DQN_REPLAY_VARIANTS | BASELINES)[name]
    if (warmup_buffer := make(100 * num_envs, num_envs, alpha)) is None:
        return {}
    warmup_buffer.prepare(recording, 0)()  # so that imports and compilation do not count as the buffer's memory
    before = get_resident_bytes()
    buffer = make(capacity, num_envs, alpha)
    assert buffer is not None
    steps = capacity // num_envs
    if buffer.fill:
        buffer.fill(recording, steps)
    else:
        add = buffer.prepare(recording, 0)
        for _ in range(steps):
            add()
    results = {"transitions": capacity, "bytes per transition": (get_resident_bytes() - before) / capacity}
    adds = (buffer.prepare(recording, step % len(recording.frames)) for step in count(steps))
    results["add, µs"] = time_call_us(adds.__next__)

    def prepare_update(size: int) -> Callable[[], Any]:
        assert buffer is not None and buffer.update is not None
        return partial(buffer.update, buffer.sample(size), np.random.default_rng().random(size, np.float32) + 0.01)

    for size in 32, 512:
        results[f"sample {size}, µs"] = time_call_us(partial(partial, buffer.sample, size))
    for size in (32, 512) if alpha else ():
        results[f"update {size}, µs"] = time_call_us(partial(prepare_update, size))
    return results


if __name__ == "__main__":
    pickle.dump(measure_buffer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
