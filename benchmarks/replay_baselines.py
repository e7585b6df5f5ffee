"""A common interface to each replay buffer, for replay.py.

`prepare` builds the arguments of one add, in the library's fastest input format, and is not timed. Every add takes
one transition per env, and every sample returns both stacks of four frames.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple, Self

import numpy as np


class Recording(NamedTuple):
    """Each array is (steps, envs, ...)."""

    frames: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    first: np.ndarray

    @classmethod
    def from_steps(cls, steps: Iterable[tuple[np.ndarray, ...]]) -> Self:
        return cls(*map(np.stack, zip(*steps, strict=True)))

    def fill_buffer(self, replay: Any, step_count: int) -> None:
        """Adds `step_count` steps to a dqn_replay buffer, repeating the recording."""
        for step in islice(cycle(zip(*self, strict=True)), step_count):
            replay.add(*step)

    def get_stacks(self, step: int) -> np.ndarray:
        return self.frames.take(range(step - 3, step + 1), axis=0, mode="wrap").swapaxes(0, 1).copy()


class Baseline(NamedTuple):
    prepare: Callable[[Recording, int], Callable[[], Any]]
    sample: Callable[[int], Any]  # returns the ids of a prioritized batch
    update: Callable[[np.ndarray, np.ndarray], Any] | None
    fill: Callable[[Recording, int], None] | None = (
        None  # adds that many steps; None if the frame contents do not matter
    )


def make_dqn_replay(capacity: int, num_envs: int, alpha: float, reuse: bool) -> Baseline:
    from dqn_replay import ReplayBuffer

    replay = ReplayBuffer(capacity, (84, 84), stack=4, num_envs=num_envs, alpha=alpha, seed=1)
    batches: dict[int, Any] = {}

    def prepare(recording: Recording, step: int) -> Callable[[], Any]:
        return partial(replay.add, recording.get_stacks(step)[:, -1], *(column[step] for column in recording[1:]))

    def sample(size: int) -> np.ndarray:
        batch = replay.sample(size, out=batches.get(size))
        if reuse:
            batches[size] = batch
        return batch.ids

    return Baseline(
        prepare, sample, replay.update_priorities, lambda recording, steps: recording.fill_buffer(replay, steps)
    )


def make_tianshou(capacity: int, num_envs: int, alpha: float, single_frames: bool) -> Baseline:
    from tianshou.data import Batch, PrioritizedVectorReplayBuffer, VectorReplayBuffer

    options: dict[str, Any] = {
        "ignore_obs_next": True,
        "stack_num": 4 if single_frames else 1,
        "save_only_last_obs": single_frames,
    }
    buffer_class: Any = partial(PrioritizedVectorReplayBuffer, alpha=alpha, beta=0.4) if alpha else VectorReplayBuffer
    replay = buffer_class(capacity, num_envs, **options)

    def prepare(recording: Recording, step: int) -> Callable[[], Any]:
        ends = {"terminated": recording.terminated[step], "truncated": np.zeros(num_envs, bool)}
        return partial(
            replay.add,
            Batch(obs=recording.get_stacks(step - 1), act=recording.actions[step], rew=recording.rewards[step], **ends),
        )

    return Baseline(prepare, lambda size: replay.sample(size)[1], getattr(replay, "update_weight", None))


def make_cpprb(capacity: int, num_envs: int, alpha: float, single_frames: bool) -> Baseline:
    from cpprb import PrioritizedReplayBuffer, ReplayBuffer

    obs = {"shape": (84, 84, 4), "dtype": np.uint8}
    columns: dict[str, Any] = {"obs": obs, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
    options = {"next_of": "obs", "stack_compress": "obs"} if single_frames else {}
    buffer_class: Any = partial(PrioritizedReplayBuffer, alpha=alpha) if alpha else ReplayBuffer
    replay = buffer_class(capacity, columns if single_frames else columns | {"next_obs": obs}, **options)

    def prepare(recording: Recording, step: int) -> Callable[[], Any]:
        """Its compression needs consecutive transitions, so it gets `num_envs` steps of one env."""
        env, start = divmod(step * num_envs, len(recording.frames))
        frames = recording.frames[np.arange(start - 4, start + num_envs) % len(recording.frames), env]
        stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0).copy()
        other_fields = {
            "act": recording.actions[step],
            "rew": recording.rewards[step],
            "done": recording.terminated[step],
        }
        return partial(replay.add, obs=stacks[:-1], next_obs=stacks[1:], **other_fields)

    return Baseline(
        prepare, lambda size: replay.sample(size).get("indexes"), getattr(replay, "update_priorities", None)
    )


def make_sb3(capacity: int, num_envs: int, alpha: float) -> Baseline | None:
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.buffers import ReplayBuffer

    if alpha:
        return None
    spaces = Box(0, 255, (4, 84, 84), np.uint8), Discrete(18)
    replay = ReplayBuffer(
        capacity, *spaces, "cpu", num_envs, optimize_memory_usage=True, handle_timeout_termination=False
    )

    def prepare(recording: Recording, step: int) -> Callable[[], Any]:
        other_fields = recording.actions[step], recording.rewards[step], recording.terminated[step]
        return partial(replay.add, recording.get_stacks(step - 1), recording.get_stacks(step), *other_fields, [])

    return Baseline(prepare, replay.sample, None)


DQN_REPLAY_VARIANTS = {
    "dqn_replay": partial(make_dqn_replay, reuse=False),
    "dqn_replay, out=": partial(make_dqn_replay, reuse=True),
}
BASELINES: dict[str, Callable[[int, int, float], Baseline | None]] = {
    "Tianshou, frames": partial(make_tianshou, single_frames=True),
    "Tianshou, stacks": partial(make_tianshou, single_frames=False),
    "cpprb, frames": partial(make_cpprb, single_frames=True),
    "cpprb, stacks": partial(make_cpprb, single_frames=False),
    "Stable-Baselines3": make_sb3,
}
# uv creates an environment for each of these. cpprb builds on no later Python, and Tianshou requires an older NumPy.
ENVIRONMENTS = {
    "Tianshou": "--python 3.14 --with tianshou==2.1.0 --with numba>=0.68",
    "cpprb": "--python 3.12 --with cpprb==11.0.0",
}
# Used to predict whether a baseline will fit in memory.
FRAMES_PER_TRANSITION = {
    "Tianshou, frames": 1,
    "Tianshou, stacks": 4,
    "cpprb, frames": 1,
    "cpprb, stacks": 8,
    "Stable-Baselines3": 4,
}
