"""Memory and training speed of Stable-Baselines3's DQN on Atari, with its own replay buffer and with dqn_replay.

Both buffers are filled by repeating one recording of a random policy. dqn_replay compresses each frame against a recent
keyframe, so the repetition saves no memory. Then the two models train in alternation.
"""

import time
from dataclasses import dataclass
from itertools import chain, cycle, islice

import ale_py
import gymnasium as gym
import numpy as np
import tyro
from common import print_system_info, print_table, require_bench_extra
from replay_timing import get_resident_bytes

from dqn_extras.sb3_replay import ReplayBuffer
from dqn_tools.console import exit_with_error

require_bench_extra()
from stable_baselines3 import DQN  # noqa: E402
from stable_baselines3.common.env_util import make_atari_env  # noqa: E402
from stable_baselines3.common.vec_env import VecFrameStack  # noqa: E402


@dataclass
class Args:
    env_id: str = "BreakoutNoFrameskip-v4"  # the game
    capacity: int = 1_000_000  # steps in dqn_replay
    their_capacity: int = 50_000  # steps in Stable-Baselines3's buffer, which takes 56 kB for each
    recorded: int = 20_000  # steps of a random policy to fill them from
    rounds: int = 7  # timed rounds of each model
    steps: int = 500  # steps per round


def make_model(env_id: str, capacity: int, use_dqn_replay: bool, learning_starts: int = 0) -> DQN:
    envs = VecFrameStack(make_atari_env(env_id, seed=1), 4)
    buffer_class = ReplayBuffer if use_dqn_replay else None
    return DQN(
        "CnnPolicy",
        envs,
        buffer_size=capacity,
        learning_starts=learning_starts,
        replay_buffer_class=buffer_class,
        seed=1,
    )


def record_transitions(args: Args) -> ReplayBuffer:
    model = make_model(args.env_id, args.recorded, use_dqn_replay=True, learning_starts=args.recorded + 4).learn(
        args.recorded
    )
    assert isinstance(model.replay_buffer, ReplayBuffer)
    return model.replay_buffer


def fill_buffer(model: DQN, recording: ReplayBuffer) -> float:
    """Returns the resident bytes that each step took."""
    assert model.replay_buffer is not None
    ids = recording.ids()
    before = get_resident_bytes()
    batches = (recording.replay.get(chunk) for chunk in cycle(np.array_split(ids, len(ids) // 20)))
    transitions = chain.from_iterable(zip(*batch[:4], batch.discounts == 0, strict=True) for batch in batches)
    shape = 1, *recording.obs_shape
    for obs, next_obs, action, reward, done in islice(transitions, model.buffer_size):
        model.replay_buffer.add(obs.reshape(shape), next_obs.reshape(shape), action, reward, done, [{}])
    return (get_resident_bytes() - before) / model.buffer_size


def measure_throughput(model: DQN, steps: int) -> float:
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return steps / (time.perf_counter() - start)


def main(args: Args) -> None:
    for name, minimum in {"capacity": 100, "their_capacity": 100, "recorded": 100, "rounds": 1, "steps": 4}.items():
        if getattr(args, name) < minimum:
            exit_with_error(f"--{name.replace('_', '-')} must be at least {minimum}, got {getattr(args, name)}")
    gym.register_envs(ale_py)
    if not str(getattr(gym.registry.get(args.env_id), "entry_point", "")).startswith("ale_py"):
        exit_with_error(f"--env-id must be an Atari game, such as PongNoFrameskip-v4, got {args.env_id!r}")
    print_system_info("onefile-dqn", "stable-baselines3", "torch")
    recording = record_transitions(args)
    models = {
        "dqn_replay": make_model(args.env_id, args.capacity, use_dqn_replay=True),
        "Stable-Baselines3": make_model(args.env_id, args.their_capacity, use_dqn_replay=False),
    }
    sizes = {name: fill_buffer(model, recording) for name, model in models.items()}
    for model in models.values():
        measure_throughput(model, 40)  # a warm-up
    speeds = np.array(
        [[measure_throughput(model, args.steps) for model in models.values()] for _ in range(args.rounds)]
    )

    rows = [["Buffer", "capacity", "GB per million steps", "steps/s, median", "range"]]
    for (name, model), speed in zip(models.items(), speeds.T, strict=True):
        memory = [f"{model.buffer_size:,}", f"{sizes[name] / 1000:.2f}"]
        rows.append([name, *memory, f"{np.median(speed):.0f}", f"{speed.min():.0f} to {speed.max():.0f}"])
    print_table(rows)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
