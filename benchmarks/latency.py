"""The time that double_dqn_atari.py spends outside training: evaluation, logging and checkpoints.

An evaluation is compared with the same number of steps in ALE's bare vector env, and a checkpoint with a synced write
of as many bytes. The replay buffer is filled from a looped recording of a random policy.

    python benchmarks/latency.py
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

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


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@contextmanager
def open_run(**flags: Any) -> Iterator[tuple[script.Run, ReplayBuffer]]:
    with TemporaryDirectory() as run_dir:
        script.check(args := script.Args(run_dir=run_dir, **flags))
        with script.Run(script.Agent(args)) as run:
            replay = run.load_checkpoint(script.make_replay_buffer(args))
            run.start()
            yield run, replay


def time_evaluation(env_id: str, episode_count: int) -> list[list[str]]:
    with open_run(env_id=env_id, eval_episodes=episode_count, eval_epsilon=1) as (run, _):
        agent, step_counts, save_evaluation = run.agent, [], run.save_evaluation

        def count_steps(returns: list[float], trajectories: list, values: dict, protocol: dict) -> None:
            step_counts.append(sum(map(len, trajectories)))
            save_evaluation(returns, trajectories, values, protocol)

        run.save_evaluation = count_steps  # type: ignore[method-assign]
        first, repeated = (time_call(lambda: script.evaluate_policy(agent, run)) for _ in range(2))
    envs = script.make_vector_env(agent.args, episode_count)

    def step_emulators() -> None:
        envs.reset(seed=np.arange(episode_count))
        for actions in agent.rng.integers(agent.num_actions, size=(step_counts[0] // episode_count, episode_count)):
            envs.step(actions)

    label = f"evaluation of {episode_count} episodes, {step_counts[0]:,} steps"
    return [[f"first {label}", f"{first:.2f}", ""], [label, f"{repeated:.2f}", f"{time_call(step_emulators):.2f}"]]


def write_synced(path: Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def time_checkpoint(env_id: str, row_count: int) -> list[list[str]]:
    with open_run(env_id=env_id) as (run, replay):
        for step in islice(cycle(record_random_steps(env_id, replay.num_envs, 4000)), row_count // replay.num_envs):
            replay.add(*step)
        run.agent.step = row_count
        run.agent.update_network(replay)
        save_seconds = time_call(lambda: run.save_checkpoint(replay))
        content = os.urandom(1000) * (sum(path.stat().st_size for path in run.directory.iterdir()) // 1000)
        run.close()
        with script.Run(run.agent) as resumed:
            load_seconds = time_call(lambda: resumed.load_checkpoint(replay))
        path, size = run.directory / "plain", f"{row_count:,} transitions, {len(content) / 1e6:,.0f} MB"
        return [
            [f"saving {size}", f"{save_seconds:.2f}", f"{time_call(lambda: write_synced(path, content)):.2f}"],
            [f"restoring {size}", f"{load_seconds:.2f}", f"{time_call(path.read_bytes):.2f}"],
        ]


def time_logging(env_id: str, point_count: int = 1000) -> list[str]:
    with open_run(env_id=env_id) as (run, replay):
        for step in record_random_steps(env_id, replay.num_envs, 100):
            replay.add(*step)
        run.agent.update_network(replay)

        def log_points() -> None:
            for run.agent.step in range(1, point_count + 1):
                run.log_metrics({"charts/epsilon": run.agent.get_epsilon(), **run.agent.metrics}, replay)
                run.write_scalars()
            run.writer.flush()

        return [f"{point_count:,} log points", f"{time_call(log_points):.2f}", ""]


def main(args: Args) -> None:
    print_system_info("torch", "ale-py")
    table = [["Seconds", "double_dqn_atari.py", "emulator or file alone"]]
    for episode_count in args.episodes:
        table += time_evaluation(args.env_id, episode_count)
    for row_count in args.rows:
        table += time_checkpoint(args.env_id, row_count)
    print_table([*table, time_logging(args.env_id)])


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
