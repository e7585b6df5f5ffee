"""Double DQN on Atari (van Hasselt, Guez and Silver, 2016; arXiv 1509.06461).

DQN with one change, in `compute_td_loss`: the online network selects the next action, the target network evaluates it.
Counts and frequencies are in steps: agent decisions of four frames each, summed over the envs.

    python double_dqn_atari.py --env-id BreakoutNoFrameskip-v4
"""

import atexit
import copy
import ctypes
import gc
import io
import json
import logging
import math
import os
import random
import re
import signal
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, fields, replace
from functools import cache, partial
from importlib import import_module, metadata, util
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import ale_py
import gymnasium as gym
import joblib
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete
from numpy.random import Generator, default_rng
from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from dqn_replay import Batch, ReplayBuffer

SCRIPT = Path(__file__)
THREAD_COUNT = min(torch.get_num_threads(), joblib.cpu_count())  # honors OMP_NUM_THREADS, affinity and CPU quotas
VALIDATION = ConfigDict(allow_inf_nan=False, extra="forbid", validate_assignment=True)
UnitInterval = Annotated[float, Field(ge=0, le=1)]


@dataclass(config=VALIDATION)
class Hyperparameters:  # a resumed run must keep all of these
    exp_name: Annotated[str, Field(pattern=r"^[^/\\]+$")] = SCRIPT.stem  # part of the run directory's name
    env_id: str = "BreakoutNoFrameskip-v4"  # an ALE game, or any env with image observations and discrete actions
    seed: NonNegativeInt = 1  # seeds the weights, the envs, exploration and the replay buffer
    num_envs: Annotated[int, Field(ge=0, le=1024)] = 0  # 0: 64 on a GPU, 8 on a CPU; the updates per step do not change
    life_loss: bool = True  # treat a lost life as terminal in the TD target; the episode continues
    fire: bool = True  # override the first action of each life with FIRE
    sticky_actions: UnitInterval | None = None  # action repeat probability; None: 0 for v4, 0.25 for v5
    clip_rewards: tyro.conf.DisallowNone[bool | None] = None  # train on the reward's sign; by default only on Atari
    buffer_size: PositiveInt = 1_000_000  # replay buffer capacity, in steps
    learning_starts: NonNegativeInt = 80_000  # steps before the first update; random unless --load-model
    train_frequency: PositiveInt = 4  # steps between updates
    gradient_steps: PositiveInt = 1  # gradient steps per update
    batch_size: Annotated[int, Field(ge=1, le=16384)] = 32  # transitions per gradient step
    gamma: UnitInterval = 0.99  # discount factor
    n_step: PositiveInt = 1  # length of the n-step return
    target_network_frequency: PositiveInt = 1000  # steps between target network updates
    tau: Annotated[UnitInterval, Field(gt=0)] = 1.0  # Polyak averaging coefficient; 1 is a hard update
    start_e: UnitInterval = 1.0  # initial epsilon
    end_e: UnitInterval = 0.01  # final epsilon
    exploration_fraction: NonNegativeFloat = 0.1  # fraction of total_timesteps over which epsilon decays
    loss: Literal["mse", "huber"] = "mse"  # loss function on the TD error
    optimizer: Literal["adam", "rmsprop"] = "adam"  # rmsprop is centered, with alpha 0.95 and no momentum
    learning_rate: PositiveFloat = 1e-4  # the optimizer's learning rate
    adam_eps: PositiveFloat = 1e-8  # added to Adam's denominator
    max_grad_norm: NonNegativeFloat = 0.0  # gradient clipping threshold; 0 disables clipping
    load_model: str | None = None  # path of the initial weights
    eval_only: bool = False  # evaluate --load-model without training
    obs_shape: ClassVar = 4, 84, 84  # stacked frames, height, width


@dataclass(config=VALIDATION)
class Args(Hyperparameters):
    total_timesteps: Annotated[int, Field(ge=1, le=2**62)] = 10_000_000  # training steps; increase it to extend a run
    run_dir: str | None = None  # directory to write to or resume from; None: a new one in runs/
    log_frequency: PositiveInt = 1000  # steps between logged losses
    checkpoint_frequency: PositiveInt = 500_000  # steps between checkpoints
    eval_frequency: NonNegativeInt | None = None  # steps between evaluations; None: a tenth of the run; 0: never
    eval_episodes: Annotated[int, Field(ge=1, le=1024)] | None = None  # episodes per evaluation; None: 10
    eval_epsilon: UnitInterval = 0.01  # epsilon during evaluation
    eval_max_frames: Annotated[int, Field(ge=4, le=2**30)] = 108_000  # truncation limit of evaluation episodes
    capture_video: bool = False  # record an episode of the final policy to video.mp4
    save_model: bool = False  # also save model.pt under CleanRL's name, {exp_name}.cleanrl_model
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # W&B project
    wandb_entity: str | None = None  # W&B entity
    cuda: bool = True  # use a CUDA GPU if available
    torch_deterministic: bool = True  # use only deterministic cuDNN algorithms
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of the hidden layers; auto: bf16 where it is faster
    compile: bool = True  # on a GPU, use torch.compile and CUDA graphs; disable to debug


# ---- Algorithm
class QNetwork(nn.Module):
    """The network of Mnih et al. (2015): uint8 frames (B, 4, 84, 84) to action values (B, actions)."""

    def __init__(self, args: Args, num_actions: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype = dtype  # of the hidden layers' arithmetic; the weights and the output stay float32
        self.network = nn.Sequential(
            PatchConv2d(args.obs_shape[0], 32, 8, stride=4),
            nn.ReLU(inplace=True),
            PatchConv2d(32, 64, 4, stride=2),
            nn.ReLU(inplace=True),
            PatchConv2d(64, 64, 3),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            WideLinear(3136, 512),
            nn.ReLU(inplace=True),
            nn.Linear(512, num_actions),
        )

    def forward(self, obs: Tensor) -> Tensor:
        x = obs.contiguous(memory_format=torch.channels_last).to(self.dtype, copy=True).div_(255)
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            x = self.network[:-1](x)
        return self.network[-1](x.float())


def compute_td_loss(agent: Agent, batch: Batch[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the loss and the Q-values of the sampled actions. On a GPU this runs inside a `CudaGraph`."""
    with torch.no_grad():
        next_actions = agent.q_network(batch.next_obs).argmax(1, keepdim=True)  # (B, 1)
        next_values = agent.target_network(batch.next_obs).gather(1, next_actions).squeeze(1)  # (B,)
        td_target = batch.returns + batch.discounts * next_values  # (B,); discounts is gamma^n, or 0 if terminal
    q_values = agent.q_network(batch.obs).gather(1, batch.actions[:, None]).squeeze(1)  # (B,)
    loss_function = F.huber_loss if agent.args.loss == "huber" else F.mse_loss
    return loss_function(q_values, td_target), q_values.detach()


def run_training_loop(agent: Agent, envs: AtariEnvs, replay: ReplayBuffer, run: Run) -> None:
    """Each iteration takes one step in every env, and runs the updates that are due while the emulators work."""
    args = agent.args
    replay.add(envs.obs[:, -1], envs.actions, envs.rewards, envs.terminated, envs.episode_start)

    while agent.step < args.total_timesteps and not run.stop_signals:
        # Act. This is the only point at which the loop waits for a GPU, so logging after it is cheap.
        envs.send(agent.select_actions(envs.obs))
        if agent.is_due(args.log_frequency):
            run.logger.log_training(agent, replay, {"charts/epsilon": agent.get_epsilon()})

        # Learn
        for _ in range(min(args.num_envs, args.total_timesteps - agent.step)):
            agent.step += 1
            if agent.step <= args.learning_starts:
                continue
            if agent.step % args.train_frequency == 0 and len(replay) > 0:
                for _ in range(args.gradient_steps):
                    agent.update_network(replay)
            if agent.step % args.target_network_frequency == 0:
                agent.update_target_network()
        agent.prefetch_batches(replay)

        # Store the newest frame of each env. The replay buffer rebuilds the stacks.
        envs.recv()
        replay.add(envs.obs[:, -1], envs.actions, envs.rewards, envs.terminated, envs.episode_start)
        run.logger.log_episodes(agent.step, zip(envs.returns[envs.done], envs.lengths[envs.done], strict=True))

        # Evaluate and save
        if agent.step < args.total_timesteps:
            if agent.step > args.learning_starts and agent.is_due(get_eval_frequency(args)):
                evaluate_policy(agent, run)
            if agent.is_due(args.checkpoint_frequency):
                run.directory.save_checkpoint(agent, replay)
        run.thread_limiter.update()


class Agent:
    # A checkpoint holds every attribute that is not named here.
    transient = ("args", "device", "dtype", "metrics", "batches", "acting_graph", "training_graph")

    def __init__(self, args: Args) -> None:
        seed_everything(args.seed)
        self.args = args
        self.device, self.dtype = configure_device(args)
        self.rng = default_rng(args.seed)
        self.step = 0
        self.schedule_steps = args.total_timesteps  # extending a run does not stretch its schedules
        self.metrics: dict[str, Tensor] = {}  # of the last gradient step, on the device
        self.batches: list[Batch] = []  # prefetched to a GPU
        with make_env(args) as env:
            self.num_actions = int(env.action_space.n)

        self.q_network = QNetwork(args, self.num_actions, self.dtype)
        self.q_network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.target_network = copy_network(self)
        self.optimizer = make_optimizer(self.q_network, args, self.device)
        self.capture_graphs()

    def capture_graphs(self) -> None:
        """Call this again after replacing a network, the optimizer or its state."""
        functions = compile_functions(self, compute_td_loss, self.optimizer.step)
        self.training_graph = CudaGraph(self, partial(self.train_on_batch, *functions))
        self.acting_graph = CudaGraph(self, torch.no_grad()(self.q_network.__call__))

    def is_due(self, frequency: int) -> bool:
        """Whether the last iteration reached a multiple of `frequency`. 0 means never."""
        return frequency > 0 and self.step % frequency < self.args.num_envs

    def get_epsilon(self) -> float:
        decay_steps = self.args.exploration_fraction * self.schedule_steps
        return float(np.interp(self.step, [0, decay_steps], [self.args.start_e, self.args.end_e]))

    def select_actions(self, obs: np.ndarray) -> np.ndarray:
        if self.step < self.args.learning_starts and not self.args.load_model:
            return self.rng.integers(self.num_actions, size=len(obs))
        q_values = self.acting_graph(torch.from_numpy(obs)).cpu().numpy()
        return sample_epsilon_greedy(q_values, self.get_epsilon(), self.rng)

    def prefetch_batches(self, replay: ReplayBuffer) -> None:
        """Upload the next iteration's batches while a GPU works on this iteration's."""
        args = self.args
        if self.device.type == "cuda" and self.metrics and not self.batches:
            update_count = args.num_envs / args.train_frequency * args.gradient_steps
            batch_count = math.ceil(min(update_count, 1024 / args.batch_size))
            batch = sample_batch(replay, args.batch_size * batch_count, self.device)
            self.batches = upload_and_split(batch, batch_count)

    def update_network(self, replay: ReplayBuffer) -> None:
        if self.training_graph.enabled and not self.metrics:
            tqdm.write("Compiling the update, which can take a minute")
        batch = self.batches.pop() if self.batches else sample_batch(replay, self.args.batch_size, self.device)
        move_learning_rates(self.optimizer, self.device)
        self.metrics = self.training_graph(*batch)

    def train_on_batch(self, compute_loss: Callable, step_optimizer: Callable, *tensors: Tensor) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        loss, q_values = compute_loss(self, Batch(*tensors))
        loss.backward()
        metrics = {"losses/td_loss": loss.detach(), "losses/q_values": q_values.mean()}
        if self.args.max_grad_norm:
            metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(self.q_network.parameters(), self.args.max_grad_norm)
        step_optimizer()
        return metrics

    def update_target_network(self) -> None:
        online_state = self.q_network.state_dict()  # parameters and buffers
        for name, target in self.target_network.state_dict().items():
            if self.args.tau < 1 and target.is_floating_point():
                target.lerp_(online_state[name], self.args.tau)
            else:
                target.copy_(online_state[name])


def sample_epsilon_greedy(q_values: np.ndarray, epsilon: float, rng: Generator) -> np.ndarray:
    num_envs, num_actions = q_values.shape
    explore = rng.random(num_envs) < epsilon
    return np.where(explore, rng.integers(num_actions, size=num_envs), q_values.argmax(1))


def copy_network(agent: Agent) -> QNetwork:
    """Return a frozen copy in eval mode. Storing its large layer in `agent.dtype` saves a cast in each pass."""
    network = copy.deepcopy(agent.q_network).requires_grad_(False).eval()
    for layer in network.modules():
        if isinstance(layer, WideLinear) and agent.args.tau == 1:  # soft updates need float32
            layer.to(agent.dtype)
    return network


def make_optimizer(network: nn.Module, args: Args, device: torch.device) -> Optimizer:
    on_gpu = device.type == "cuda"
    options: Any = {"params": network.parameters(), "lr": args.learning_rate, "capturable": on_gpu}
    if args.optimizer == "adam":
        return torch.optim.Adam(eps=args.adam_eps, fused=not on_gpu, foreach=on_gpu, **options)
    eps = 0.1 / args.batch_size  # closest to DeepMind's 0.01, which is inside the square root and for a summed loss
    return torch.optim.RMSprop(alpha=0.95, eps=eps, centered=True, **options)


def make_replay_buffer(args: Args) -> ReplayBuffer:
    stack, *frame_shape = args.obs_shape
    return ReplayBuffer(
        args.buffer_size,
        frame_shape,
        stack=stack,
        num_envs=args.num_envs,
        n_step=args.n_step,
        gamma=args.gamma,
        seed=args.seed,
    )


# ---- Environments
WRAPPERS: list[Callable] = []  # applied to each env's grayscale frames, before frame stacking
ALE_OPTIONS = {"game", "frameskip", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


class AtariEnvs:
    """A vector env with next-step autoreset: the step after `done` ignores its action and sets `episode_start`."""

    def __init__(self, args: Args, num_envs: int, rng: Generator, **options: Any) -> None:
        self.args = args
        meanings = inspect_env(args.env_id).unwrapped.get_action_meanings() if is_atari(args) else []
        self.fire_action = meanings.index("FIRE") if args.fire and "FIRE" in meanings else None
        self.vector_env = make_vector_env(args, num_envs, **options)
        self.is_async = isinstance(self.vector_env, ale_py.AtariVectorEnv)

        seeds = rng.integers(2**31, size=num_envs)
        self.obs, self.info = self.vector_env.reset(seed=seeds if self.is_async else seeds.tolist())
        self.actions, self.rewards, self.returns, self.lengths = np.zeros((4, num_envs), np.int64)
        self.terminated, self.done = np.zeros((2, num_envs), bool)
        self.episode_start, self.life_start = np.ones((2, num_envs), bool)

    def send(self, actions: np.ndarray) -> None:
        """Start a step."""
        self.actions = actions if self.fire_action is None else np.where(self.life_start, self.fire_action, actions)
        if self.is_async:
            self.vector_env.send(self.actions)

    def recv(self) -> None:
        """Finish the step. `rewards` and `terminated` (includes life loss) are for training; `returns` are raw."""
        previous_lives = self.info.get("lives", 0)
        result = self.vector_env.recv() if self.is_async else self.vector_env.step(self.actions)
        self.obs, raw_rewards, terminated, truncated, self.info = result

        lives = self.info.get("lives", 0)
        has_lives = lives > 0 if is_atari(self.args) else self.info.get("_lives", False)  # ALE shows 0 before the end
        life_lost = has_lives & (lives < previous_lives)

        self.episode_start = self.done
        self.life_start = self.episode_start | life_lost
        self.done = terminated | truncated
        self.terminated = terminated | (life_lost & self.args.life_loss)
        self.rewards = np.sign(raw_rewards) if self.args.clip_rewards else raw_rewards
        self.returns = np.where(self.episode_start, 0, self.returns + raw_rewards)
        self.lengths = self.info.get("episode_frame_number", np.where(self.episode_start, 0, self.lengths + 1))

    def close(self) -> None:
        self.vector_env.close()


def make_vector_env(args: Args, num_envs: int, max_frames: int = 108_000, **env_options: Any) -> Any:
    """Use ALE's multithreaded C++ vector env, unless it would ignore a wrapper or an option."""
    env = inspect_env(args.env_id)
    spec = env.spec
    has_wrappers = WRAPPERS or spec.additional_wrappers or spec.max_episode_steps
    has_other_options = env_options or spec.kwargs.keys() - ALE_OPTIONS
    if type(env.unwrapped) is not ale_py.AtariEnv or has_wrappers or has_other_options:
        return gym.vector.SyncVectorEnv([partial(make_env, args, max_frames, **env_options)] * num_envs)

    stack, height, width = args.obs_shape
    return ale_py.AtariVectorEnv(
        spec.kwargs["game"],
        num_envs,
        num_threads=min(num_envs, THREAD_COUNT),
        stack_num=stack,
        img_height=height,
        img_width=width,
        repeat_action_probability=get_sticky_probability(args),
        full_action_space=spec.kwargs.get("full_action_space", False),
        max_num_frames_per_episode=min(max_frames, spec.kwargs.get("max_num_frames_per_episode", max_frames)),
        reward_clipping=False,  # AtariEnvs clips the rewards
        use_fire_reset=False,  # and presses FIRE
    )


def make_env(args: Args, max_frames: int = 108_000, **options: Any) -> Any:
    """One env with gymnasium's wrappers, which give the same frames as ALE's vector env."""
    stack, height, width = args.obs_shape
    sticky_probability = get_sticky_probability(args)
    if is_atari(args):
        spec = inspect_env(args.env_id).spec
        if spec.max_episode_steps:  # convert the id's limit from steps to frames
            options["max_episode_steps"] = int(spec.max_episode_steps * np.mean(spec.kwargs.get("frameskip", 4)))
        env = gym.make(args.env_id, frameskip=1, repeat_action_probability=sticky_probability, **options)
        has_noop = env.unwrapped.get_action_meanings()[0] == "NOOP"  # type: ignore[attr-defined]
        env = wrappers.AtariPreprocessing(env, noop_max=30 if has_noop else 0, screen_size=(width, height))
    else:
        env = wrappers.ResizeObservation(wrap_grayscale(gym.make(args.env_id, **options)), (height, width))
        if sticky_probability:
            env = wrappers.StickyAction(env, sticky_probability)

    for wrapper in WRAPPERS:
        env = wrapper(env)
    env = wrappers.TimeLimit(FilterInfo(env), max_frames // 4)
    return wrappers.FrameStackObservation(env, stack, padding_type="zero")


@cache
def inspect_env(env_id: str) -> Any:
    """Return a closed env, for its spec and spaces."""
    sys.path.append(os.getcwd())  # for the module in an id such as my_envs:Mine-v0
    if env_id not in gym.registry:  # a package such as MinAtar registers its ids through an entry point
        for entry_point in metadata.entry_points(group="gymnasium.envs", name=env_id.split("/")[0]):
            entry_point.load()()
    atexit.register(inspect_env.cache_clear)  # otherwise ALE reports a leak after torch.compile
    with gym.make(env_id, disable_env_checker=True) as env:
        return env


def is_atari(args: Args) -> bool:
    return isinstance(inspect_env(args.env_id).unwrapped, ale_py.AtariEnv)


def get_sticky_probability(args: Args) -> float:
    if args.sticky_actions is not None:
        return args.sticky_actions
    return inspect_env(args.env_id).spec.kwargs.get("repeat_action_probability", 0.25) if is_atari(args) else 0.0


def wrap_grayscale(env: Any) -> gym.Env:
    """Give an env with image observations Atari's interface: uint8 grayscale frames and zero-based actions."""
    space = env.observation_space
    actions = env.action_space
    is_image = isinstance(space, Box) and len(space.shape) in (2, 3) and space.is_bounded()
    if not is_image or not isinstance(actions, Discrete):
        raise ValueError(f"expected a bounded 2-D or 3-D Box and Discrete actions, got {space} and {actions}")

    channels_first = len(space.shape) == 3 and space.shape[0] < min(space.shape[1:])
    channel_count = np.atleast_3d(space.low).shape[0 if channels_first else 2]
    low = np.float32(space.low.min())
    value_range = np.float32(space.high.max()) - low
    is_binary = space.dtype.kind != "f" and value_range == 1
    is_rgba = space.shape[2:] == (4,) and space.dtype == np.uint8 and not is_binary
    is_color = channel_count == 3 or is_rgba
    if not (channel_count == 1 or is_color or is_binary):
        raise ValueError(f"channels must be grayscale, RGB, uint8 RGBA (last axis), or bool, got {space}")

    def convert_image(image: np.ndarray) -> np.ndarray:
        image = np.atleast_3d(np.moveaxis(image, 0, -1) if channels_first else image)
        image = 255 / value_range * (image - low)
        intensities = np.arange(1, channel_count + 1) / channel_count  # each binary channel gets its own
        gray = image[..., :3] @ [0.299, 0.587, 0.114] if is_color else (image * intensities).max(2)
        return gray.round().astype(np.uint8)

    env = wrappers.TransformAction(env, lambda action: int(actions.start + action), Discrete(actions.n))
    return wrappers.TransformObservation(env, convert_image, Box(0, 255, convert_image(space.low).shape, np.uint8))


class FilterInfo(gym.Wrapper):
    """Keeps only the `info` values that AtariEnvs reads, because a vector env fails on those that it cannot batch."""

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return obs, self.filter_info(info)

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, self.filter_info(info)

    def filter_info(self, info: dict) -> dict:
        return {name: info[name] for name in ("lives", "episode_frame_number") if np.isscalar(info.get(name))}


@cache
def validate_env(env_id: str, capture_video: bool) -> None:
    wrap_grayscale(inspect_env(env_id))
    options: Any = {"render_mode": "rgb_array"} if capture_video else {}
    with gym.make(env_id, **options) as env:
        image, _ = env.reset(seed=0)
        if capture_video and np.ndim(env.render()) != 3:  # type: ignore[arg-type]
            raise ValueError("--capture-video requires render_mode='rgb_array'")

    if image.shape[2:] == (3,) and image.dtype == np.uint8 and 1 < np.ptp(image) <= 10:  # as in MiniGrid
        raise ValueError(
            "its three channels hold small indices, not colors; use cartpole_ddqn.py, "
            "or a wrapper that renders pixels, such as MiniGrid's RGBImgPartialObsWrapper"
        )


# ---- Evaluation
class EvalStep(NamedTuple):
    predicted_value: float
    reward: float
    terminated: bool


def get_eval_frequency(args: Args) -> int:
    return max(args.total_timesteps // 10, 100_000) if args.eval_frequency is None else args.eval_frequency


def run_episodes(agent: Agent, envs: list[AtariEnvs], rng: Generator) -> Iterator:
    """Run one episode in each env, with a copy of the network. Yield the env and an `EvalStep` after each step."""
    graph = CudaGraph(agent, copy_network(agent))
    active = envs
    while active:
        padding = envs[len(active) :] if graph.enabled else []  # a graph's shapes are fixed
        obs = np.concatenate([env.obs for env in active + padding])
        q_values = graph(torch.from_numpy(obs)).cpu().numpy()[: len(active)]
        actions = sample_epsilon_greedy(q_values, agent.args.eval_epsilon, rng)

        for index, env in enumerate(active):
            env.send(actions[[index]])
        for index, env in enumerate(active):
            env.recv()
            yield env, EvalStep(q_values[index].max(), env.rewards.item(), env.terminated.item())
        active = [env for env in active if not env.done]


def evaluate_policy(agent: Agent, run: Run) -> None:
    """Run each episode in its own env and to its end, so that the mean is not biased toward short episodes."""
    args = agent.args
    episodes: dict[AtariEnvs, list] = {}
    with fork_rng(args.seed) as rng, ExitStack() as stack:
        for _ in range(args.eval_episodes or 10):
            env = stack.enter_context(closing(AtariEnvs(args, 1, rng, max_frames=args.eval_max_frames)))
            episodes[env] = []

        for env, step in run_episodes(agent, list(episodes), rng):
            episodes[env].append(step)
            run.thread_limiter.update(reserved_cores=len(episodes) - 1)  # for the emulators
            if run.stop_signals:
                return

    returns = [float(env.returns[0]) for env in episodes]
    max_steps = min(args.eval_max_frames // 4, inspect_env(args.env_id).spec.max_episode_steps or math.inf)
    report = summarize_episodes(agent, returns, episodes.values(), max_steps)
    report["protocol"] = {
        "env_id": args.env_id,
        "epsilon": args.eval_epsilon,
        "max_frames": args.eval_max_frames,
        "noop_max": 30 if is_atari(args) else 0,
        "sticky_actions": get_sticky_probability(args),
        "fire_on_new_life": env.fire_action is not None,
    }

    run.directory.save_evaluation(agent, report)
    run.logger.log_evaluation(agent, report)
    run.on_evaluation(report)


def summarize_episodes(agent: Agent, returns: list[float], episodes: Collection, max_steps: float) -> dict:
    """The predicted and actual values are means over the states where truncation hides at most 1% of the return."""
    gamma = agent.args.gamma
    truncated_lengths = [len(episode) for episode in episodes if not episode[-1].terminated]
    max_steps = min([max_steps, *truncated_lengths])  # an env may have an undeclared time limit

    predicted = []
    actual = []
    for episode in episodes:
        discounted_return = 0.0
        for index, step in reversed(list(enumerate(episode))):
            discounted_return = step.reward + (0 if step.terminated else gamma * discounted_return)
            if gamma ** (max_steps - index) <= 0.01 or (gamma == 1 and not truncated_lengths):
                predicted.append(step.predicted_value)
                actual.append(discounted_return)

    report = {
        "step": agent.step,
        "mean_return": fmean(returns),
        "returns": returns,
        "episodes_cut_off": len(truncated_lengths),
    }
    if actual:
        report |= {"predicted_value": fmean(predicted), "actual_value": fmean(actual)}
    return report


def record_video(agent: Agent, run: Run) -> None:
    args = agent.args
    path = run.directory.path.resolve() / "video.partial.mp4"
    fps = 15 if is_atari(args) else inspect_env(args.env_id).metadata.get("render_fps", 30)
    with (
        add_error_context("the evaluation is saved, but recording the video failed"),
        fork_rng(args.seed) as rng,
        closing(AtariEnvs(args, 1, rng, max_frames=args.eval_max_frames, render_mode="rgb_array")) as envs,
        import_module("imageio.v2").get_writer(path, fps=fps, macro_block_size=2) as writer,
    ):
        for _ in run_episodes(agent, [envs], rng):
            writer.append_data(envs.vector_env.render()[0])
    path.replace(path.with_name("video.mp4"))


# ---- Device
COMPILE_OPTIONS: Any = {"dynamic": False, "options": {"deterministic": True, "combo_kernels": True}}


def configure_device(args: Args) -> tuple:
    """Set process-wide performance options. Return the device, and the dtype of the hidden layers."""
    on_gpu = args.cuda and torch.cuda.is_available()
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")  # TF32, as in convolutions
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.benchmark = not args.torch_deterministic
    torch.set_flush_denormal(True)  # Adam moments of dead units decay to denormals, which are slow on CPUs
    if sys.platform == "linux":  # make glibc retain freed memory, to avoid page faults in every update
        ctypes.CDLL(None).mallopt(-1, 2**29)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD

    has_bf16 = torch.cuda.is_bf16_supported(False) if on_gpu else torch.cpu.get_capabilities().get("avx512_bf16")
    use_bf16 = args.precision == "bf16" or (args.precision == "auto" and has_bf16)
    return torch.device("cuda" if on_gpu else "cpu"), torch.bfloat16 if use_bf16 else torch.float32


def compile_functions(agent: Agent, *functions: Callable) -> Iterable:
    """Compile for a GPU of the Ampere generation or newer, if Triton is installed. Other GPUs only use CUDA graphs."""
    is_supported = agent.device.type == "cuda" and util.find_spec("triton") and torch.cuda.is_bf16_supported(False)
    if not (agent.args.compile and is_supported):
        return functions

    logging.getLogger("torch._dynamo.variables.torch").setLevel("ERROR")  # warns about the optimizer's profiler hook
    torch.compiler.reset()  # earlier compilations would count toward the limit of eight
    return [torch.compile(function, **COMPILE_OPTIONS) for function in functions]


class PatchConv2d(nn.Conv2d):
    """An nn.Conv2d. In a compiled update it is a matrix product over patches, which is faster than cuDNN."""

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.kernel_size[0]
        stride = self.stride[0]
        is_plain = self.padding == (0, 0) and self.dilation == (1, 1) and self.groups == 1
        is_square = self.kernel_size == (kernel, kernel) and self.stride == (stride, stride)
        is_tiled = all(size % stride == 0 for size in (kernel, *x.shape[2:]))
        if not (torch.compiler.is_compiling() and is_plain and is_square and is_tiled) or self.bias is None:
            return super().forward(x)

        patches = ExtractPatches.apply(x.permute(0, 2, 3, 1), kernel, stride)
        y = F.linear(patches, self.weight.permute(0, 2, 3, 1).flatten(1)) + self.bias.to(x.dtype)
        return y.permute(0, 3, 1, 2)


class ExtractPatches(torch.autograd.Function):
    """(B, H, W, C) to (B, rows, columns, kernel * kernel * C). Its gradient has no atomic adds, so is deterministic."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: int, stride: int) -> Tensor:
        ctx.input_shape = x.shape
        ctx.kernel = kernel
        ctx.stride = stride
        return x.unfold(1, kernel, stride).unfold(2, kernel, stride).permute(0, 1, 2, 4, 5, 3).flatten(3)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        """A patch is n x n tiles of stride x stride pixels. Shift each tile to its position in the image, and sum."""
        n = ctx.kernel // ctx.stride
        tiles = gradient.unflatten(3, (n, ctx.stride, n, ctx.stride, -1))
        shifted_tiles = [
            F.pad(tiles[:, :, :, i, :, j].transpose(2, 3), (0, 0, 0, 0, j, n - 1 - j, 0, 0, i, n - 1 - i))
            for i in range(n)
            for j in range(n)
        ]
        return sum(shifted_tiles).reshape(ctx.input_shape), None, None  # type: ignore[union-attr]


class WideLinear(nn.Linear):
    """A large hidden nn.Linear. For float32 CPU batches it runs as a 1x1 convolution, which has faster kernels."""

    def forward(self, x: Tensor) -> Tensor:
        is_cpu_batch = x.is_cpu and x.dtype == torch.float32 and x.dim() == 2 and len(x) >= 8
        if not is_cpu_batch or self.weight.numel() < 2**20 or self.bias is None:
            return super().forward(x)
        image = self.weight[None, None].permute(0, 3, 1, 2)  # (1, inputs, 1, outputs), a channels-last view
        y = F.conv2d(image, x[:, :, None, None], dilation=2)[0, :, 0]  # dilation=1 selects a slow single-thread kernel
        return y.contiguous() + self.bias.to(y.dtype)


class ThreadLimiter:
    """OpenMP threads spin while they wait, so PyTorch gets only the cores that were free in the last second."""

    def __init__(self, device: torch.device) -> None:
        self.max_threads = THREAD_COUNT if device.type == "cpu" else 1  # one thread suffices to feed a GPU
        self.free_cores = self.max_threads
        self.sample_time = -math.inf
        self.other_cpu_time = 0.0

    def update(self, reserved_cores: int = 0) -> None:
        now = time.monotonic()
        if now > self.sample_time + 1:
            cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(psutil.cpu_count())
            times = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
            other_cpu_time = sum(t.user + t.system + getattr(t, "nice", 0) for t in times) - time.process_time()
            busy_cores = (other_cpu_time - self.other_cpu_time) / (now - self.sample_time)
            self.free_cores = min(round(len(cores) - busy_cores), self.max_threads)
            self.sample_time = now
            self.other_cpu_time = other_cpu_time

        thread_count = max(1, self.free_cores - min(reserved_cores, self.free_cores // 2))
        if thread_count != torch.get_num_threads() and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(thread_count)


def sample_batch(replay: ReplayBuffer, batch_size: int, device: torch.device, **options: Any) -> Batch[Tensor]:
    """Channels-last, and pinned for a GPU. PyTorch reuses a pinned block only after its upload has finished."""
    on_gpu = device.type == "cuda"
    empty = partial(torch.empty, batch_size, pin_memory=on_gpu)
    stacks = partial(empty, replay.stack, *replay.frame_shape, dtype=torch.uint8, memory_format=torch.channels_last)
    batch = Batch(stacks(), stacks(), empty(dtype=torch.int64), empty(), empty(), empty(), empty(dtype=torch.int64))
    arrays = Batch(*(tensor.numpy() for tensor in batch))
    replay.sample(batch_size, out=arrays, num_threads=min(THREAD_COUNT, 4) if on_gpu else 1, **options)
    return batch


def upload_and_split(batch: Batch[Tensor], batch_count: int) -> list[Batch]:
    """Upload on a second stream, which overlaps the queued updates. Each part is a strided, so unbiased, sample."""
    main_stream = torch.cuda.current_stream()
    with torch.cuda.stream(get_stream("upload")):
        tensors = [tensor.cuda(non_blocking=True) for tensor in batch]
    main_stream.wait_stream(get_stream("upload"))
    for tensor in tensors:
        tensor.record_stream(main_stream)  # its memory is not reused before the updates have read it
    parts = [tensor.unflatten(0, (-1, batch_count)).unbind(1) for tensor in tensors]
    return [Batch(*fields) for fields in zip(*parts, strict=True)]


@cache
def get_stream(name: str) -> torch.cuda.Stream:
    return torch.cuda.Stream()


def move_learning_rates(optimizer: Optimizer, device: torch.device) -> None:
    """A CUDA graph reads each rate from one tensor. Copy to it whatever was assigned to `group["lr"]`."""
    if device.type != "cuda":
        return
    for group in optimizer.param_groups:
        if "device_lr" not in group:
            group["device_lr"] = torch.empty((), device=device)
        if group["lr"] is not group["device_lr"]:
            group["lr"] = group["device_lr"].fill_(group["lr"])


class CudaGraph:
    """Runs `function` three times, then captures it and replays the graph. Python numbers and branches are frozen
    at capture, .item() fails, and each call overwrites the previous output. --no-compile disables this."""

    def __init__(self, agent: Agent, function: Callable) -> None:
        self.function = function
        self.device = agent.device
        self.enabled = agent.args.compile and self.device.type == "cuda"
        self.graph: Any = torch.cuda.CUDAGraph() if self.enabled else None
        self.call_count = 0
        self.inputs: list = []
        self.output: Any = None
        warnings.filterwarnings("ignore", ".*capturable=True")  # raised by the optimizer in uncaptured calls

    def __call__(self, *tensors: Tensor) -> Any:
        if not self.enabled:
            return self.function(*(tensor.to(self.device, non_blocking=True) for tensor in tensors))

        if not self.inputs:
            self.inputs = [torch.empty_like(tensor, device=self.device) for tensor in tensors]
        for destination, tensor in zip(self.inputs, tensors, strict=True):
            destination.copy_(tensor if tensor.is_cuda else tensor.pin_memory(), non_blocking=True)

        self.call_count += 1
        stream = get_stream("capture")
        if self.call_count <= 3:  # compilation and lazy initialization cannot be captured
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.output = self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(stream)
            return self.output
        if self.call_count == 4:
            gc.collect()  # destroying another graph during capture invalidates the capture
            with torch.cuda.graph(self.graph, stream=stream):
                self.output = self.function(*self.inputs)
        self.graph.replay()
        return self.output


# ---- Checkpoints
DEVICE_OPTIONS = "capturable", "fused", "foreach", "device_lr"  # of an optimizer; they are not restored
PROTOCOL_ARGS = "eval_episodes", "eval_epsilon", "eval_max_frames"  # evaluations are comparable if these are equal


class RunError(RuntimeError):
    """The command line shows its message without a traceback."""


@contextmanager
def add_error_context(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = " ".join(str(error).split()) or repr(error)
        raise RunError(f"{context}: {message}") from error


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def get_rng_state() -> dict:
    numpy_state = [np.asarray(item).tolist() for item in np.random.get_state()]
    state = {"python_rng": random.getstate(), "numpy_rng": numpy_state, "torch_rng": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda_rng"] = torch.cuda.get_rng_state()
    return state


def set_rng_state(state: dict) -> None:
    random.setstate(state["python_rng"])
    np.random.set_state(tuple(state["numpy_rng"]))
    torch.set_rng_state(state["torch_rng"].cpu())
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda_rng"].cpu())


@contextmanager
def fork_rng(seed: int) -> Iterator[Generator]:
    """Use random streams that are the same each time, and independent of training's."""
    state = get_rng_state()
    seed_everything(seed + 1)
    try:
        yield default_rng([seed, 1])
    finally:
        set_rng_state(state)


def get_agent_state(agent: Agent) -> dict:
    """An attribute that cannot be saved and loaded is an error before training. Later, the others are still saved."""
    state = {}
    for name, value in vars(agent).items():
        if name in agent.transient:
            continue
        if isinstance(value, Generator):
            value = value.bit_generator.state
        elif isinstance(value, Optimizer):
            value, state[f"{name}.param_groups"] = value.state_dict().values()
        elif hasattr(value, "state_dict"):
            value = value.state_dict()

        try:
            load_torch_data(serialize(value))
            state[name] = value
        except Exception as error:
            message = f"cannot save Agent.{name}; use tensors, arrays or built-in types, or name it in `transient`"
            if agent.step == 0:
                raise RunError(message) from error
            warnings.warn(message, stacklevel=1)
    return state


def set_agent_state(agent: Agent, state: dict) -> None:
    """An attribute that `state` lacks keeps its value."""
    for name, saved in state.items():
        value: Any = getattr(agent, name, None)
        if isinstance(value, Generator):
            value.bit_generator.state = saved
        elif isinstance(value, Optimizer):
            groups = value.state_dict()["param_groups"]
            for group, options in zip(groups, state.get(f"{name}.param_groups", groups), strict=True):
                group |= {key: options[key] for key in options if key not in DEVICE_OPTIONS}
                group["lr"] = float(group["lr"])
            value.load_state_dict({"state": saved, "param_groups": groups})
        elif hasattr(value, "state_dict"):
            value.load_state_dict(saved)
        elif name.isidentifier() and not name.endswith("_rng"):
            setattr(agent, name, restore_value(value, saved))


def restore_value(value: Any, saved: Any) -> Any:
    """Tensors are restored in place, since an optimizer or a CUDA graph may refer to them."""
    match value, saved:
        case Tensor(), Tensor() if value.shape == saved.shape:
            value.data.copy_(saved)
            return value
        case list(), list() if len(value) == len(saved):
            return list(map(restore_value, value, saved, strict=True))
        case dict(), dict():
            for key in saved:
                saved[key] = restore_value(value.get(key), saved[key])
    return saved


def require_finite(agent: Agent) -> None:
    """An infinite Adam moment freezes its weight at a finite value, so check the optimizer too."""
    moments = [tensor for state in agent.optimizer.state.values() for tensor in state.values()]
    if not all(torch.as_tensor(tensor).isfinite().all() for tensor in [*agent.q_network.parameters(), *moments]):
        raise RunError(f"the weights or the optimizer's state are not finite at step {agent.step}")


def serialize_weights(agent: Agent) -> bytes:
    require_finite(agent)
    return serialize({name: tensor.cpu().contiguous() for name, tensor in agent.q_network.state_dict().items()})


def serialize(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def load_torch_data(data: bytes, device: Any = "cpu") -> Any:
    """Runs no code from `data`. To load other types, register them with torch.serialization.add_safe_globals."""
    if zipfile.ZipFile(io.BytesIO(data)).testzip():  # torch.load does not verify checksums
        raise ValueError("CRC mismatch")
    multiarray = np._core.multiarray  # type: ignore[attr-defined]  # pickles of arrays name its functions
    dtypes = [type(np.dtype(code)) for code in np.typecodes["All"]]
    torch.serialization.add_safe_globals(
        [Batch, np.ndarray, np.dtype, multiarray._reconstruct, multiarray.scalar, *dtypes]
    )
    return torch.load(io.BytesIO(data), device, weights_only=True)


def load_model(agent: Agent, path: str) -> None:
    with add_error_context(f"cannot load {path}"):
        for network in agent.q_network, getattr(agent, "target_network", agent.q_network):
            network.load_state_dict(load_torch_data(Path(path).expanduser().read_bytes()))
        require_finite(agent)


def read_json(path: Path) -> dict:
    with add_error_context(f"cannot load {path}"):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def read_stored_args(run_dir: str | None) -> dict:
    """Return the arguments with which `run_dir` was last started, if any."""
    stored = read_json(Path(run_dir, "config.json").expanduser()).get("args", {}) if run_dir else {}
    if stored:
        stored.setdefault("clip_rewards", True)  # runs that predate this argument clipped on every env
    return {field.name: stored[field.name] for field in fields(Args) if field.name in stored}


@cache
def read_source(path: str) -> bytes:
    """The cache keeps the source that was imported, even if the file is edited later."""
    return Path(path).read_bytes()


def read_sources(env_id: str = "") -> dict:
    """Return this script, and the loaded local modules that it, `env_id` or another of them imports, by file name."""
    libraries = [os.path.abspath(path) for path in sys.path if any(Path(path).glob("*.dist-info"))]
    excluded = os.path.dirname(os.__file__), *libraries

    sources = {SCRIPT.name: read_source(__file__)}
    text = f"\nimport {env_id}\n".encode() + read_source(__file__)
    for name, module in reversed(sys.modules.copy().items()):  # each importer precedes its imports
        path = str(getattr(getattr(module, "__spec__", None), "origin", None))  # generated code has no spec
        package = name.split(".")[0]
        pattern = rf"[\n'\"]( *(import|from) .*\b{package}\b|{package}[\w.]*:\w)"  # a statement, or an entry point
        if path.endswith(".py") and not path.startswith(excluded) and re.search(pattern.encode(), text):
            sources.setdefault(f"{name}.py", read_source(path))
            text += read_source(path)
    return sources


class RunDirectory:
    """The files of a run. Every write is atomic."""

    def __init__(self, args: Args) -> None:
        name = re.sub("[/:]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns()}")
        self.path = Path(args.run_dir or f"runs/{name}").expanduser()
        self.config: dict = {}

    def acquire_lock(self, args: Args, stack: ExitStack) -> None:
        """Create the directory, or check that it holds a run of this script with these hyperparameters."""
        with add_error_context(f"cannot lock {self.path}"):
            stack.enter_context(FileLock(self.path / ".lock", timeout=1))
        self.config = read_json(self.path / "config.json")

        if "args" not in self.config:
            if self.config or any(self.path.glob("*.p[ty]")):
                raise RunError(f"--run-dir {self.path} contains scripts, models or a config.json, but no run")
            return
        if not (self.path / SCRIPT.name).exists() and any(self.path.glob("*.py")):
            raise RunError(f"{self.path} was started by another script than {SCRIPT.name}")
        stored = Args(**read_stored_args(args.run_dir))
        for field in fields(Hyperparameters):
            value = getattr(stored, field.name)
            if value != getattr(args, field.name):
                raise RunError(f"{self.path} was started with {field.name}={value!r}")

    def load_checkpoint(self, agent: Agent) -> ReplayBuffer:
        """Restore the agent. Return the stored replay buffer, or an empty one if training does not need it."""
        path = self.path / "checkpoint.pt"
        if path.exists() or self.config.get("step", (self.path / "model.pt").exists()):
            with add_error_context(f"cannot resume from {path}"):
                state = load_torch_data(path.read_bytes(), agent.device)
                if state.pop("version") != 1:
                    raise ValueError("expected format version 1")
                set_rng_state(get_rng_state() | state)  # a checkpoint may lack some
                set_agent_state(agent, state)
                if agent.step < agent.args.total_timesteps:
                    return ReplayBuffer.load(self.path / f"checkpoint-{agent.step}.replay")
        return make_replay_buffer(agent.args)

    def save_checkpoint(self, agent: Agent, replay: ReplayBuffer) -> None:
        """The replay file is named by its step, so renaming checkpoint.pt into place commits both."""
        self.write("model.pt", serialize_weights(agent))
        replay_path = self.path / f"checkpoint-{agent.step}.replay"
        with add_error_context("cannot save the replay buffer"):
            replay.save(replay_path)
        self.write("checkpoint.pt", serialize(get_agent_state(agent) | get_rng_state() | {"version": 1}))

        for path in self.path.glob("checkpoint-*.replay*"):
            if path != replay_path:
                path.unlink()
        self.config["step"] = agent.step
        self.save_config()

    def record_start(self, agent: Agent) -> None:
        """Record the arguments and, if training follows, a snapshot of the source and the package versions."""
        args = agent.args
        config = self.config
        if "best_evaluation" in config:
            config.setdefault("best_args", config["args"])
        config["args"] = asdict(args) | {"total_timesteps": max(args.total_timesteps, agent.step)}
        config["step"] = agent.step
        config.setdefault("wandb_id", os.urandom(16).hex())
        if agent.step >= args.total_timesteps:
            self.write("model.pt", serialize_weights(agent))  # it may be missing, or be from an unfinished checkpoint
            return

        snapshots = config.setdefault("code", [])
        prefix = f"code-{len(snapshots)}/" if (self.path / SCRIPT.name).exists() else ""
        sources = read_sources(args.env_id)
        snapshots.append({"file": prefix + SCRIPT.name, "from_step": agent.step, "modules": list(sources)[1:]})
        config["versions"] = {package.name: package.version for package in metadata.distributions()}
        config |= {"device": str(agent.device), "dtype": str(agent.dtype), "schedule_steps": agent.schedule_steps}
        self.save_config()
        for name, source in sources.items():
            self.write(prefix + name, source)

    def save_evaluation(self, agent: Agent, report: dict) -> None:
        """Only new weights, evaluated with the same flags as best_model.pt, can replace it."""
        config = self.config
        previous = read_json(self.path / "evaluation.json")
        best_args = config.get("best_args", config["args"])
        is_comparable = all(best_args[name] == config["args"][name] for name in PROTOCOL_ARGS)
        is_better = report["mean_return"] >= config.get("best_evaluation", report)["mean_return"]
        if is_comparable and is_better and agent.step != previous.get("step", 0):
            self.write("best_model.pt", serialize_weights(agent))
            config["best_evaluation"] = {"step": agent.step, "mean_return": report["mean_return"]}

        with open(self.path / "evaluations.jsonl", "a") as file:
            if previous and file.tell() == 0:  # the run predates this file
                print(json.dumps(previous), file=file)
            print(json.dumps(report), file=file)
        self.save_config()
        self.write("evaluation.json", json.dumps(report, indent=2).encode())

    def save_config(self) -> None:
        self.write("config.json", json.dumps(self.config, indent=2).encode())

    def write(self, name: str, content: bytes) -> None:
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        with add_error_context(f"cannot write {path}"), open(f"{path}.partial", "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


# ---- Logging
class Logger:
    """Writes to TensorBoard, to Weights & Biases with --track, and to a progress bar."""

    def __init__(self, agent: Agent, directory: RunDirectory, stack: ExitStack) -> None:
        args = agent.args
        path = directory.path
        action = f"Resuming from step {agent.step}" if agent.step else "Starting a new run"
        print(f"{action} in {path}, on {agent.device} in {agent.dtype}", file=sys.stderr)

        if args.track:
            tracker = import_module("wandb").init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                name=path.name,
                id=directory.config["wandb_id"],
                resume="allow",
                config=asdict(args),
                allow_val_change=True,
                sync_tensorboard=True,
            )
            stack.enter_context(tracker)

        self.writer = stack.enter_context(SummaryWriter(path.resolve(), purge_step=agent.step + 1, flush_secs=1))
        rows = "".join(f"\n|{name}|`` {value} ``|" for name, value in asdict(args).items())
        self.writer.add_text("hyperparameters", f"|param|value|\n|-|-|{rows}", agent.step)

        interval = 0.5 if sys.stderr.isatty() else 60
        bar = tqdm(initial=agent.step, total=args.total_timesteps, unit="step", mininterval=interval, disable=False)
        self.bar = stack.enter_context(bar)

    def log_scalars(self, step: int, scalars: dict) -> None:
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, float(value), step)

    def log_training(self, agent: Agent, replay: ReplayBuffer, scalars: dict) -> None:
        """Also stops a run that has diverged, or whose replay buffer will not fit in memory."""
        if agent.step == self.bar.initial:
            return
        scalars["charts/SPS"] = (agent.step - self.bar.initial) / self.bar.format_dict["elapsed"]
        scalars["charts/learning_rate"] = agent.optimizer.param_groups[0]["lr"]
        if agent.metrics:  # a limit of infinity only measures the norm
            scalars["losses/grad_norm"] = nn.utils.clip_grad_norm_(agent.q_network.parameters(), math.inf)
        self.log_scalars(agent.step, scalars | agent.metrics)
        if not math.isfinite(agent.metrics.get("losses/td_loss", 0)):
            require_finite(agent)

        forecast = replay.forecast(agent.args.total_timesteps)
        if forecast.shortage:
            raise RunError(f"{forecast.shortage}; start a new run with --buffer-size {forecast.capacity}")
        phase = "training" if agent.metrics else "warm-up"
        self.bar.desc = f"{phase}, replay buffer {replay.nbytes / 1e6:,.0f} of {forecast.nbytes / 1e6:,.0f} MB"

    def log_episodes(self, step: int, episodes: Iterable) -> None:
        """Log the (return, length) of each episode that has just ended, and advance the progress bar."""
        for episodic_return, length in episodes:
            self.log_scalars(step, {"charts/episodic_return": episodic_return, "charts/episodic_length": length})
            self.bar.postfix = f"return {episodic_return:.1f}"
        self.bar.update(step - self.bar.n)

    def log_evaluation(self, agent: Agent, report: dict) -> None:
        scalars = {f"eval/{name}": value for name, value in report.items() if isinstance(value, float)}
        scalars["eval/episodic_return"] = scalars.pop("eval/mean_return")
        self.log_scalars(agent.step, scalars)

        note = "" if agent.optimizer.state or agent.args.eval_only else ", during the warm-up"
        returns = report["returns"]
        tqdm.write(f"Step {agent.step}: mean return {fmean(returns):.1f} over {len(returns)} episodes{note}")


# ---- Entry points
class Run(NamedTuple):
    directory: RunDirectory
    logger: Logger
    thread_limiter: ThreadLimiter
    stop_signals: list[int]  # polled by the loops, so that checkpoints fall between steps
    on_evaluation: Callable


def catch_stop_signals(stack: ExitStack) -> list:
    """Return a list to which stop signals are appended. A second Ctrl-C interrupts at once."""
    received: list = []

    def handle_signal(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with suppress(ValueError):  # only the main thread can set handlers
        for number in signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                previous_handler = signal.signal(number, handle_signal)
                stack.callback(signal.signal, number, previous_handler)
    return received


def check(args: Args) -> None:
    """Resolve the defaults that depend on the device or a stored run, and reject invalid arguments."""
    if args.eval_only and not args.load_model:
        raise RunError("--eval-only requires --load-model")
    if args.track:
        with add_error_context("--track requires the `track` extra"):
            metadata.version("wandb")
    if args.capture_video:
        with add_error_context("--capture-video requires the `video` extra"):
            metadata.version("imageio-ffmpeg")
    with add_error_context(f"--env-id {args.env_id!r}"):
        validate_env(args.env_id, args.capture_video)

    stored = read_stored_args(args.run_dir)
    if args.num_envs == 0:
        args.num_envs = stored.get("num_envs", 64 if args.cuda and torch.cuda.is_available() else 8)
    if args.clip_rewards is None:
        args.clip_rewards = stored.get("clip_rewards", is_atari(args))
    with add_error_context(f"--buffer-size {args.buffer_size}"):
        make_replay_buffer(args)


def train(args: Args, on_evaluation: Callable = lambda report: None) -> Path:
    """Restore the last checkpoint, train for the remaining steps, evaluate, and return the run directory.

    `on_evaluation` is called with each evaluation's report, as it is stored in evaluation.json.
    """
    args = replace(args)
    check(args)
    agent = Agent(args)
    get_agent_state(agent)  # fails if an attribute cannot be saved
    directory = RunDirectory(args)
    if args.load_model and not (directory.path / "checkpoint.pt").exists():
        load_model(agent, args.load_model)

    with ExitStack() as stack:
        directory.acquire_lock(args, stack)
        replay = directory.load_checkpoint(agent)
        directory.record_start(agent)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        logger = Logger(agent, directory, stack)
        run = Run(directory, logger, ThreadLimiter(agent.device), catch_stop_signals(stack), on_evaluation)

        if agent.step < args.total_timesteps and not args.eval_only:
            with closing(AtariEnvs(args, args.num_envs, agent.rng)) as envs:
                try:
                    run_training_loop(agent, envs, replay, run)
                finally:
                    directory.save_checkpoint(agent, replay)
        if args.save_model:
            directory.write(f"{args.exp_name}.cleanrl_model", serialize_weights(agent))
        if not run.stop_signals:
            evaluate_policy(agent, run)
        if args.capture_video and not run.stop_signals:
            record_video(agent, run)

    if run.stop_signals:
        print(f"Stopped at step {agent.step}. To resume, pass --run-dir {str(directory.path)!r}", file=sys.stderr)
        sys.exit(128 + run.stop_signals[0])
    return directory.path


def main() -> None:
    try:
        run_dir = tyro.cli(Args, description=__doc__).run_dir
        with add_error_context("the arguments stored in --run-dir are invalid for this script"):
            defaults = Args(**read_stored_args(run_dir))
        train(tyro.cli(Args, default=defaults))
    except RunError as error:
        sys.exit(f"error: {error}")


read_sources()  # caches them now, since a file may be edited before a run starts

if __name__ == "__main__":
    main()
