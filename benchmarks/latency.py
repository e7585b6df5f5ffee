"""The time that double_dqn_atari.py spends outside training: evaluation, logging and checkpoints.

An evaluation is compared with the same number of steps in ALE's bare vector env, and a checkpoint with a synced write
of as many bytes. The replay buffer is filled from a looped recording of a random policy.

    python benchmarks/latency.py
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import tyro
from common import print_system_info, print_table, record_random_steps

import double_dqn_atari as script
from dqn_replay import ReplayBuffer


@dataclass
class Args:
    env_id: str = "SeaquestNoFrameskip-v4"
    episodes: tuple[int, ...] = (1, 10)  # episodes per evaluation
    rows: tuple[int, ...] = (10_000, 1_000_000)  # transitions per checkpoint
    log_points: int = 1000


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@contextmanager
def open_run(**flags: Any) -> Iterator[tuple[script.Agent, ReplayBuffer, script.Run]]:
    with TemporaryDirectory() as run_dir, ExitStack() as stack:
        args = script.Args(run_dir=run_dir, **flags)
        script.check(args)
        agent = script.Agent(args)
        directory = script.RunDirectory(args)
        directory.record_start(agent)
        logger = script.Logger(agent, directory, stack)
        run = script.Run(directory, logger, script.ThreadLimiter(agent.device), [], lambda report: None)
        yield agent, script.make_replay_buffer(args), run


def time_evaluation(env_id: str, episode_count: int) -> list[list[str]]:
    with (
        open_run(env_id=env_id, eval_episodes=episode_count, eval_epsilon=1) as (agent, _, run),
        patch.object(script, "summarize_episodes", wraps=script.summarize_episodes) as summarize_episodes,
    ):
        seconds = time_call(lambda: script.evaluate_policy(agent, run))
    step_count = sum(map(len, summarize_episodes.call_args.args[2]))

    def step_emulators() -> None:
        envs = script.make_vector_env(agent.args, episode_count)
        envs.reset(seed=np.arange(episode_count))
        for actions in agent.rng.integers(agent.num_actions, size=(step_count // episode_count, episode_count)):
            envs.step(actions)

    label = f"evaluation of {episode_count} episodes, {step_count:,} steps"
    return [[label, f"{seconds:.2f}", f"{time_call(step_emulators):.2f}"]]


def write_synced(path: Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def time_checkpoint(env_id: str, row_count: int) -> list[list[str]]:
    with open_run(env_id=env_id) as (agent, replay, run):
        recording = record_random_steps(env_id, replay.num_envs, min(row_count, 4000))
        for step in islice(cycle(recording), row_count // replay.num_envs):
            replay.add(*step)
        agent.step = row_count
        agent.update_network(replay)
        save_seconds = time_call(lambda: run.directory.save_checkpoint(agent, replay))
        content = os.urandom(1000) * (sum(path.stat().st_size for path in run.directory.path.iterdir()) // 1000)
        load_seconds = time_call(lambda: run.directory.load_checkpoint(agent))

        path = run.directory.path / "plain"
        size = f"{row_count:,} transitions, {len(content) / 1e6:,.0f} MB"
        return [
            [f"saving {size}", f"{save_seconds:.2f}", f"{time_call(lambda: write_synced(path, content)):.2f}"],
            [f"restoring {size}", f"{load_seconds:.2f}", f"{time_call(path.read_bytes):.2f}"],
        ]


def time_logging(env_id: str, point_count: int) -> list[str]:
    with open_run(env_id=env_id) as (agent, replay, run):
        for step in record_random_steps(env_id, replay.num_envs, 100):
            replay.add(*step)
        agent.update_network(replay)

        def log_points() -> None:
            for _ in range(point_count):
                agent.step += 1
                run.logger.log_training(agent, replay, {"charts/epsilon": agent.get_epsilon()})
            run.logger.writer.flush()

        return [f"{point_count:,} log points", f"{time_call(log_points):.2f}", ""]


def main(args: Args) -> None:
    print_system_info("torch", "ale-py")
    table = [["Seconds", "double_dqn_atari.py", "emulator or file alone"]]
    for episode_count in args.episodes:
        table += time_evaluation(args.env_id, episode_count)
    for row_count in args.rows:
        table += time_checkpoint(args.env_id, row_count)
    print_table([*table, time_logging(args.env_id, args.log_points)])


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
