"""dqn_replay as the replay buffer of Stable-Baselines3 or CleanRL. This one file can also be copied.

    from dqn_extras.sb3_replay import ReplayBuffer

    model = DQN("CnnPolicy", envs, replay_buffer_class=ReplayBuffer)

In a CleanRL script, import ReplayBuffer from here instead of cleanrl_utils.buffers. Transitions are stored losslessly,
and stacked frames are stored once and compressed.
"""

import copy
import math
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from gymnasium import spaces

import dqn_replay

try:  # load_replay_buffer accepts only its own subclasses
    from stable_baselines3.common.buffers import ReplayBuffer as Base
except ImportError:
    Base = object  # type: ignore[assignment, misc]

SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


class ReplayBufferSamples(NamedTuple):
    observations: torch.Tensor
    actions: torch.Tensor
    next_observations: torch.Tensor
    dones: torch.Tensor
    rewards: torch.Tensor
    discounts: torch.Tensor | None = None  # with n_steps above 1


class UnsupportedAttribute:
    """Replaces one of the arrays that Stable-Baselines3's buffers expose. Any use of it raises."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def raise_error(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"this buffer has no `{self.name}` array: use get(ids()) or sample()")

    __set__ = __getitem__ = __setitem__ = __array__ = __len__ = raise_error


class DonesAttribute(UnsupportedAttribute):
    def __setitem__(self, index: Any, value: Any) -> None:  # type: ignore[override]
        """With optimize_memory_usage, learn() marks an env reset here. This buffer detects resets from `obs`."""


def infer_frame_stack(shape: tuple[int, ...]) -> int:
    """The number of frames along an observation's first axis. A wrong value affects only memory use."""
    if len(shape) > 3:
        return shape[0]
    if len(shape) == 3 and shape[0] == min(shape):
        return shape[0] // 3 if shape[0] % 3 == 0 else shape[0]  # RGB or grayscale
    return 1


class ReplayBuffer(Base):
    """Takes the arguments of Stable-Baselines3's ReplayBuffer and NStepReplayBuffer, and `frame_stack`.

    `frame_stack` is the number of frames along an observation's first axis; by default it is inferred from the shape.
    `optimize_memory_usage` has no effect, and is compatible with every other argument.
    """

    observations: Any = UnsupportedAttribute()
    next_observations: Any = UnsupportedAttribute()
    actions: Any = UnsupportedAttribute()
    rewards: Any = UnsupportedAttribute()
    timeouts: Any = UnsupportedAttribute()
    dones: Any = DonesAttribute()

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int | None = None,
    ) -> None:
        for name, space in ("observation_space", observation_space), ("action_space", action_space):
            if not isinstance(space, SPACES):
                kinds = ", ".join(kind.__name__ for kind in SPACES)
                raise NotImplementedError(f"{name} must be one of {kinds}, got {type(space).__name__}")
        for name, count in ("buffer_size", buffer_size), ("n_envs", n_envs), ("n_steps", n_steps):
            if not isinstance(count, int | np.integer) or count < 1:
                raise ValueError(f"{name} must be a positive integer, got {count!r}")
        if n_steps > 1 and gamma is None:
            raise ValueError("gamma must be given with n_steps, and be the same as the model's")
        self.obs_shape = observation_space.shape or (1,)
        self.frame_stack = infer_frame_stack(self.obs_shape) if frame_stack is None else frame_stack
        if self.frame_stack < 1 or self.obs_shape[0] % self.frame_stack:
            raise ValueError(f"frame_stack must divide the first axis of {self.obs_shape}, got {frame_stack}")

        self.buffer_size = max(buffer_size // n_envs, 1)  # for each env
        self.observation_space = observation_space
        self.action_space = action_space
        self.obs_dtype = np.dtype(observation_space.dtype)
        self.action_dtype = np.dtype(np.float32 if action_space.dtype == np.float64 else action_space.dtype)
        self.action_dim = math.prod(action_space.shape or ())
        self.device = torch.device("cuda" if device == "auto" else device)
        if self.device.type == "cuda" and not torch.cuda.is_available():
            self.device = torch.device("cpu")
        self.n_envs = n_envs
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = n_steps
        self.gamma = gamma if gamma is not None and n_steps > 1 else 1.0
        self.reset()

    def reset(self) -> None:
        """Empties the buffer. Observations are stored as raw bytes, so any dtype is supported."""
        frame_bytes = math.prod(self.obs_shape) * self.obs_dtype.itemsize // self.frame_stack
        self.replay = dqn_replay.ReplayBuffer(
            (max(self.buffer_size, self.n_steps) + self.frame_stack) * self.n_envs,  # including the oldest obs
            (frame_bytes,),
            stack=self.frame_stack,
            num_envs=self.n_envs,
            n_step=self.n_steps,
            gamma=self.gamma,
            seed=np.random.randint(2**31),  # both libraries seed NumPy's global generator
            action_shape=(self.action_dim,),
            action_dtype=np.float32 if self.action_dtype.kind == "f" else np.int64,
        )
        self.step_count = 0
        self.pos = 0
        self.full = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "step_count" not in state:  # pickles of release 0.2.0 lack it
            self.step_count = int(self._copy_truncated().ids().max(initial=0)) // self.n_envs

    def size(self) -> int:
        self._apply_cursor()
        return self.buffer_size if self.full else self.pos

    def add(
        self,
        obs: np.ndarray,
        next_obs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Any,
    ) -> None:
        self._apply_cursor()
        timeouts = np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination:
            if isinstance(infos, dict):
                raise TypeError("infos must be a list with a dict for each env, or handle_timeout_termination False")
            timeouts[:] = [info.get("TimeLimit.truncated", False) for info in infos]
        dones = np.ravel(done).astype(bool)
        actions = np.asarray(action, self.action_dtype).reshape(self.n_envs, self.action_dim)
        self.replay.add_transitions(
            self._to_frames("obs", obs),
            actions.astype(self.replay.action_dtype),
            np.ravel(reward),
            self._to_frames("next_obs", next_obs),
            terminated=dones & ~timeouts,
            truncated=dones | timeouts,  # marks the episode's end; `terminated` takes precedence
        )
        self.step_count += 1
        self.pos, self.full = self._compute_cursor()

    def sample(self, batch_size: int, env: Any = None) -> ReplayBufferSamples:  # type: ignore[override]
        """`env` is a VecNormalize, which normalizes the observations and rewards."""
        size = self.size()
        is_overridden = getattr(self._get_samples, "__func__", None) is not ReplayBuffer._get_samples
        if size == 0 or (len(self.replay) > 0 and not is_overridden):
            return self._to_samples(self.replay.sample(batch_size, **self._get_batch_options()), env)
        pending_count = self.replay.n_step - 1 if size >= self.replay.n_step else 0
        steps = np.random.randint(self.step_count - size, self.step_count - pending_count, batch_size)
        return self._get_samples(steps % self.buffer_size, env=env)

    def ids(self) -> np.ndarray:
        """The ids of the transitions with complete n-step returns, oldest first."""
        self._apply_cursor()
        return self.replay.ids()

    def get(self, ids: np.ndarray, env: Any = None) -> ReplayBufferSamples:
        self._apply_cursor()
        return self._to_samples(self.replay.get(ids, **self._get_batch_options()), env)

    def to_torch(self, array: np.ndarray, copy: bool = True) -> torch.Tensor:
        return torch.asarray(array, device=self.device, copy=copy or None)

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> ReplayBufferSamples:  # type: ignore[override]
        """The transitions at these indices of the ring buffer, each from a random env."""
        indices = np.asarray(batch_inds)
        if np.any((indices < 0) | (indices >= self.size())):
            raise IndexError(f"batch_inds must be in [0, {self.size()}), got {indices.min()} to {indices.max()}")
        ages = (self.pos - 1 - indices) % self.buffer_size
        ids = (self.step_count - ages) * self.n_envs + np.random.randint(0, self.n_envs, len(indices))
        replay = self._copy_truncated() if np.any(ages < self.replay.n_step - 1) else self.replay
        return self._to_samples(replay.get(ids, **self._get_batch_options()), env)

    @staticmethod
    def _normalize_obs(obs: Any, env: Any = None) -> Any:
        return obs if env is None else env.normalize_obs(obs)

    @staticmethod
    def _normalize_reward(reward: np.ndarray, env: Any = None) -> np.ndarray:
        return reward if env is None else env.normalize_reward(reward)

    def _get_batch_options(self) -> dict[str, Any]:
        return {"sequences": True, "n_step": self.n_steps, "gamma": self.gamma}

    def _compute_cursor(self) -> tuple[int, bool]:
        return self.step_count % self.buffer_size, self.step_count >= self.buffer_size

    def _apply_cursor(self) -> None:
        """Applies an assignment to `pos` and `full` by the caller."""
        if (self.pos, self.full) == self._compute_cursor():
            return
        if self.pos != 0 or self.full:
            raise NotImplementedError(
                f"`pos` and `full` can only be set to 0 and False, which empties the buffer: "
                f"got {self.pos} and {self.full}, expected {self._compute_cursor()}"
            )
        ReplayBuffer.reset(self)

    def _copy_truncated(self) -> dqn_replay.ReplayBuffer:
        """A copy in which one more step starts new episodes, which completes every n-step return."""
        replay = copy.deepcopy(self.replay)
        zeros = np.zeros(self.n_envs, bool)
        frames = np.zeros((self.n_envs, *replay.frame_shape), np.uint8)
        replay.add(frames, np.zeros((self.n_envs, self.action_dim), int), zeros, zeros, first=~zeros)
        return replay

    def _to_frames(self, name: str, obs: np.ndarray) -> np.ndarray:
        obs = np.ascontiguousarray(obs, self.obs_dtype)
        shape = self.n_envs, *self.obs_shape
        if obs.squeeze().shape != tuple(length for length in shape if length != 1):
            raise ValueError(f"{name} must have shape {shape}, got {obs.shape}")
        return obs.reshape(self.n_envs, self.frame_stack, -1).view(np.uint8)

    def _to_samples(self, batch: dqn_replay.Batch, env: Any) -> ReplayBufferSamples:
        obs, next_obs = (frames.view(self.obs_dtype).reshape(-1, *self.obs_shape) for frames in batch[:2])
        steps = np.count_nonzero(batch.weights, axis=1, keepdims=True)
        dones = batch.discounts.any(axis=1, keepdims=True) == 0
        rewards = batch.returns.copy()  # each reward is normalized separately, so recover them from the returns
        rewards[:, :-1] -= self.gamma * batch.returns[:, 1:]
        normalized_rewards = self._normalize_reward(rewards.copy(), env)
        returns = batch.returns[:, :1]
        if not np.array_equal(normalized_rewards, rewards):
            returns = (normalized_rewards * batch.weights) @ self.gamma ** np.arange(self.n_steps)[:, None]
        obs, next_obs = self._normalize_obs(obs, env), self._normalize_obs(next_obs, env)
        actions = batch.actions[:, 0].astype(self.action_dtype)
        arrays = [obs, actions, next_obs, dones.astype(np.float32), returns.astype(np.float32)]
        if self.replay.n_step > 1:
            arrays.append((self.gamma**steps).astype(np.float32))
        return ReplayBufferSamples(*(self.to_torch(array, copy=False) for array in arrays))
