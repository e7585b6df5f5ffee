from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

_Array = TypeVar("_Array")

class Batch(NamedTuple, Generic[_Array]):
    obs: _Array
    next_obs: _Array
    actions: _Array
    returns: _Array
    discounts: _Array
    weights: _Array
    ids: _Array

class Sequences(NamedTuple, Generic[_Array]):
    obs: _Array
    actions: _Array
    rewards: _Array
    terminated: _Array
    mask: _Array

class Episode(NamedTuple):
    frames: NDArray[Any]
    actions: NDArray[Any]
    rewards: NDArray[Any]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    complete: bool = True
    extras: dict[str, NDArray[Any]] | None = None

class Extra(NamedTuple):
    at_obs: NDArray[Any]
    at_action: NDArray[Any]
    at_next_obs: NDArray[Any]

class Forecast(NamedTuple):
    nbytes: int
    shortage: str | None
    capacity: int

class ReplayBuffer:
    def __init__(
        self,
        capacity: int,
        frame_shape: Sequence[int] = (84, 84),
        dtype: DTypeLike = "uint8",
        *,
        stack: int = 1,
        num_envs: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        alpha: float = 0.0,
        seed: int | None = None,
        action_shape: Sequence[int] = (),
        action_dtype: DTypeLike = "int64",
        reward_shape: Sequence[int] = (),
        extras: dict[str, tuple[Any, Any]] | None = None,
    ) -> None: ...
    def add(
        self,
        frames: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike,
        first: ArrayLike,
        *,
        extras: dict[str, Any] | None = None,
        final_frames: NDArray[Any] | Sequence[ArrayLike | None] | None = None,
        final_extras: dict[str, Any] | None = None,
    ) -> None: ...
    def add_transitions(
        self,
        obs: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_obs: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
    ) -> None: ...
    def add_episode(self, episode: Episode) -> None: ...
    def sample(
        self,
        batch_size: int,
        beta: float = 0.4,
        *,
        out: Batch[NDArray[Any]] | None = None,
        sequences: bool = False,
        n_step: int | None = None,
        gamma: float | None = None,
        num_threads: int = 1,
    ) -> Batch[NDArray[Any]]: ...
    def ids(self) -> NDArray[np.int64]: ...
    def get(
        self,
        ids: ArrayLike,
        *,
        out: Batch[NDArray[Any]] | None = None,
        sequences: bool = False,
        n_step: int | None = None,
        gamma: float | None = None,
        num_threads: int = 1,
    ) -> Batch[NDArray[Any]]: ...
    def get_sequences(
        self,
        ids: ArrayLike,
        length: int,
        *,
        burn_in: int = 0,
        out: Sequences[NDArray[Any]] | None = None,
        num_threads: int = 1,
    ) -> Sequences[NDArray[Any]]: ...
    def iterate_episodes(self) -> Iterator[Episode]: ...
    def reseed(self, seed: int | None) -> None: ...
    def get_extras(self, ids: ArrayLike, *, n_step: int | None = None) -> dict[str, Extra]: ...
    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int: ...
    def forecast(self, frames: int) -> Forecast: ...
    def save(self, path: str | PathLike[str]) -> None: ...
    @staticmethod
    def load(path: str | PathLike[str]) -> ReplayBuffer: ...
    def __len__(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def capacity(self) -> int: ...
    @property
    def frame_shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def stack(self) -> int: ...
    @property
    def num_envs(self) -> int: ...
    @property
    def n_step(self) -> int: ...
    @property
    def gamma(self) -> float: ...
    @property
    def alpha(self) -> float: ...
    @property
    def action_shape(self) -> tuple[int, ...]: ...
    @property
    def action_dtype(self) -> np.dtype[Any]: ...
    @property
    def reward_shape(self) -> tuple[int, ...]: ...
    @property
    def extras(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]: ...

class SumTree:
    def __init__(self, capacity: int) -> None: ...
    def set(self, indices: ArrayLike, values: ArrayLike) -> None: ...
    def get(self, indices: ArrayLike) -> NDArray[np.float64]: ...
    def find(self, prefix_sums: ArrayLike) -> NDArray[np.int64]: ...
    @property
    def total(self) -> float: ...
    @property
    def capacity(self) -> int: ...
