"""What the benchmarks share: real frames, and the printing of results."""

import math
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib.metadata import version

import numpy as np
import torch

import double_dqn_atari as script
from dqn_tools.console import format_markdown_table, require_extra


def require_bench_extra() -> None:
    require_extra("bench", "stable_baselines3")


def generate_random_steps(env_id: str, num_envs: int, steps: int) -> Iterator[tuple[np.ndarray, ...]]:
    """The arguments of ReplayBuffer.add for each step, as the Atari scripts would pass them."""
    args = script.Args(env_id=env_id, num_envs=num_envs)
    script.check(args)
    rng = np.random.default_rng(1)
    with closing(script.AtariEnvs(args, num_envs, rng)) as envs:
        for _ in range(steps):
            yield envs.obs[:, -1], envs.actions, envs.rewards, envs.terminated, envs.episode_start
            envs.send(rng.integers(envs.vector_env.single_action_space.n, size=num_envs))
            envs.recv()


def record_random_steps(env_id: str, num_envs: int, rows: int) -> list[tuple[np.ndarray, ...]]:
    steps = generate_random_steps(env_id, num_envs, math.ceil(rows / num_envs))
    return [tuple(column.copy() for column in step) for step in steps]


def print_system_info(*packages: str) -> None:
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    print(f"{platform.system()} {platform.machine()}, {torch.get_num_threads()} of {os.cpu_count()} cores{gpu}")
    print(", ".join(f"{name} {version(name)}" for name in packages), flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{format_markdown_table(rows)}", flush=True)
