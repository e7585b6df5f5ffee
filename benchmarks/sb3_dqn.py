"""Stable-Baselines3's DQN doing the same work as this project's scripts, under the same flags. training.py runs it."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch
import tyro
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack
from torch.utils.tensorboard import SummaryWriter

from dqn_extras import ddqn_vizdoom


@dataclass
class Args:
    env_id: str
    total_timesteps: int
    learning_starts: int
    start_e: float
    end_e: float
    batch_size: int = 32
    train_frequency: int = 4
    target_network_frequency: int = 1000
    buffer_size: int = 100_000  # its speed does not depend on this, and a million stacks would take 56 GB
    hidden_sizes: tuple[int, ...] = ()  # for vector observations; empty for images
    num_envs: int = 1
    subprocesses: bool = False  # one process per env


class ProgressLogger(BaseCallback):
    """Writes the tag that training.py reads its times from, every 100 steps."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, self.writer = args, SummaryWriter()

    def _on_step(self) -> bool:
        if self.num_timesteps % 100 < self.args.num_envs:
            seconds = time.time() - self.model.start_time / 1e9
            self.writer.add_scalar("charts/SPS", self.num_timesteps / seconds, self.num_timesteps)
        return True

    def _on_training_end(self) -> None:
        self.writer.close()


class DoomEnv(gym.Env):
    """The env and the frames of ddqn_vizdoom.py."""

    def __init__(self, env_id: str) -> None:
        self.exit_stack = ExitStack()
        self.doom_env = ddqn_vizdoom.DoomEnv(self.exit_stack.enter_context(ddqn_vizdoom.start_game_process(env_id)), 0)
        self.observation_space = gym.spaces.Box(0, 255, self.doom_env.obs.shape, np.uint8)
        self.action_space = self.doom_env.env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.doom_env.reset(int(self.np_random.integers(2**31)))
        return self.doom_env.obs, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        (doom_env := self.doom_env).step(action)
        return doom_env.obs, doom_env.reward * ddqn_vizdoom.Args.reward_scale, doom_env.terminated, doom_env.done, {}

    def close(self) -> None:
        self.exit_stack.close()


class DoomFeatures(BaseFeaturesExtractor):
    """The default network of ddqn_vizdoom.py."""

    def __init__(self, observation_space: gym.Space) -> None:
        super().__init__(observation_space, 512)
        self.layers = ddqn_vizdoom.Sequential()

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layers(obs)


def make_vector_env(args: Args) -> VecEnv:
    options: dict[str, Any] = {"n_envs": args.num_envs, "seed": 1}
    options["vec_env_cls"] = SubprocVecEnv if args.subprocesses else DummyVecEnv
    if args.env_id.startswith("Vizdoom"):
        return make_vec_env(lambda: DoomEnv(args.env_id), **options)
    if args.hidden_sizes:
        return make_vec_env(args.env_id, **options)
    return VecFrameStack(make_atari_env(f"ale_py:{args.env_id}", **options), 4)


def main(args: Args) -> None:
    gym.register_envs(ale_py)
    network: dict[str, Any] = {"net_arch": list(args.hidden_sizes)}
    network |= {"features_extractor_class": DoomFeatures} if args.env_id.startswith("Vizdoom") else {}
    model = DQN(
        "MlpPolicy" if args.hidden_sizes else "CnnPolicy",
        envs := make_vector_env(args),
        buffer_size=args.buffer_size,
        learning_starts=args.learning_starts,
        batch_size=args.batch_size,
        train_freq=max(args.train_frequency // args.num_envs, 1),  # it counts steps of all envs at once
        gradient_steps=max(args.num_envs // args.train_frequency, 1),
        target_update_interval=args.target_network_frequency,
        exploration_initial_eps=args.start_e,
        exploration_final_eps=args.end_e,
        policy_kwargs=network,
        device="cpu" if args.hidden_sizes else "auto",  # a small dense network is faster on the CPU
        seed=1,
    )
    model.learn(args.total_timesteps, callback=ProgressLogger(args))
    envs.close()


if __name__ == "__main__":
    main(tyro.cli(Args))
