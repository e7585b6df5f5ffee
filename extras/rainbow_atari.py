"""Rainbow on Atari (Hessel et al., 2018; arXiv 1710.02298).

The dueling agent with three changes. `QNetwork` outputs a return distribution per action. The loss, which is also the
priority, is its cross-entropy with the target of `project_distribution`. `NoisyLinear` replaces epsilon-greedy.
Counts and frequencies are in steps: agent decisions of four frames each, summed over the envs.

    python extras/rainbow_atari.py --env-id BreakoutNoFrameskip-v4
"""

import copy
import ctypes
import gc
import io
import json
import math
import os
import random
import signal
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from importlib import import_module
from importlib.metadata import distributions, entry_points, version
from pathlib import Path
from typing import Annotated, Any, Literal

import ale_py
import gymnasium as gym
import joblib
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from gymnasium.spaces import Box, Discrete
from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.utils._pytree import tree_all, tree_map
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from dqn_replay import Batch, ReplayBuffer

UnitInterval = Annotated[float, Field(ge=0, le=1)]
THREAD_COUNT = min(torch.get_num_threads(), joblib.cpu_count())  # honors OMP_NUM_THREADS, affinity and CPU quotas
LEGACY_ARGS = {"clip_rewards": True}  # the values in stored runs that predate these arguments


@dataclass(config=ConfigDict(allow_inf_nan=False, extra="forbid"))
class Hyperparameters:  # a resumed run must keep all of these
    exp_name: Annotated[str, Field(pattern=r"^[^/\\]+$")] = Path(__file__).stem  # part of the run directory's name
    env_id: str = "BreakoutNoFrameskip-v4"  # an ALE game, or any env with image observations and discrete actions
    seed: NonNegativeInt = 1  # seeds the weights, the envs, exploration and the replay buffer
    num_envs: Annotated[int, Field(ge=0, le=1024)] = 0  # 0: 32 on a GPU, 8 on a CPU; the updates per step do not change
    life_loss: bool = True  # treat a lost life as terminal in the TD target; the episode continues
    fire: bool = True  # override the first action of each life with FIRE
    sticky_actions: UnitInterval | None = None  # action repeat probability; None: 0 for v4, 0.25 for v5
    clip_rewards: bool | None = None  # train on the reward's sign; None: only on Atari
    buffer_size: PositiveInt = 1_000_000  # replay buffer capacity, in steps
    learning_starts: NonNegativeInt = 80_000  # steps before the first update; random unless --load-model
    train_frequency: PositiveInt = 4  # steps between updates
    gradient_steps: PositiveInt = 1  # gradient steps per update
    batch_size: PositiveInt = 32  # transitions per gradient step
    gamma: UnitInterval = 0.99  # discount factor
    n_step: PositiveInt = 3  # length of the n-step return
    target_network_frequency: PositiveInt = 8000  # steps between target network updates
    tau: Annotated[UnitInterval, Field(gt=0)] = 1.0  # Polyak averaging coefficient; 1 is a hard update
    start_e: UnitInterval = 1.0  # initial epsilon; used only with --noisy-std 0
    end_e: UnitInterval = 0.01  # final epsilon
    exploration_fraction: NonNegativeFloat = 0.1  # fraction of total_timesteps over which epsilon decays
    optimizer: Literal["adam", "rmsprop"] = "adam"  # rmsprop is centered, with alpha 0.95 and no momentum
    learning_rate: PositiveFloat = 6.25e-5  # initial learning rate
    end_lr_fraction: UnitInterval = 1.0  # final learning rate, as a fraction of the initial one
    adam_eps: PositiveFloat = 1.5e-4  # added to Adam's denominator
    weight_decay: NonNegativeFloat = 0.0  # AdamW's decoupled weight decay
    max_grad_norm: NonNegativeFloat = 0.0  # gradient clipping threshold; 0 disables clipping
    network: Literal["nature", "data-efficient", "small"] = "nature"  # see QNetwork
    motion: bool = False  # feed frame differences to the first layer, so that small objects are learned sooner
    double: bool = True  # the online network selects the target's action
    n_atoms: Annotated[int, Field(ge=2)] = 51  # size of the return distribution's evenly spaced support
    v_min: float = -10.0  # lower bound of the support
    v_max: float = 10.0  # upper bound of the support
    noisy_std: NonNegativeFloat = 0.5  # initial noise scale times sqrt(in_features); 0: epsilon-greedy instead
    random_shift: Annotated[int, Field(ge=0, le=42)] = 0  # maximum shift of sampled observations, in pixels
    prioritized_replay: bool = True  # sample transitions by their loss instead of uniformly
    prioritized_replay_alpha: UnitInterval = 0.5  # sampling probability is proportional to priority ** alpha
    prioritized_replay_beta: UnitInterval = 0.4  # initial importance-sampling exponent; it is annealed to 1
    prioritized_replay_eps: PositiveFloat = 1e-6  # added to each priority, so that none is 0
    load_model: str | None = None  # path of the initial weights
    eval_only: bool = False  # evaluate --load-model without training

    @property
    def obs_shape(self) -> tuple[int, int, int]:
        return (4, 42, 42) if self.network == "small" else (4, 84, 84)


@dataclass
class Args(Hyperparameters):
    total_timesteps: Annotated[int, Field(ge=1, le=2**62)] = 10_000_000  # training steps; increase it to extend a run
    run_dir: str | None = None  # directory to write to or resume from; None: a new one in runs/
    log_frequency: PositiveInt = 1000  # steps between logged losses
    checkpoint_frequency: PositiveInt = 500_000  # steps between checkpoints
    eval_frequency: NonNegativeInt | None = None  # steps between evaluations; None: 100,000 or more; 0: final only
    eval_episodes: Annotated[int, Field(ge=1, le=65535)] | None = None  # None: total_timesteps / 100,000, from 1 to 10
    eval_epsilon: UnitInterval = 0.001  # epsilon during evaluation
    eval_max_frames: Annotated[int, Field(ge=4, le=2**30)] = 108_000  # truncation limit of evaluation episodes
    capture_video: bool = False  # record the final evaluation's first episode to video.mp4
    save_model: bool = False  # also save model.pt under CleanRL's name, {exp_name}.cleanrl_model
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # W&B project
    wandb_entity: str | None = None  # W&B entity
    cuda: bool = True  # use a CUDA GPU if available
    torch_deterministic: bool = True  # use only deterministic cuDNN algorithms
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of the hidden layers; auto: bf16 on CPUs that support it
    compile: bool = True  # capture CUDA graphs on a GPU; disable to debug


# ---- Algorithm
class NoisyLinear(nn.Linear):
    """Adds factorized Gaussian noise of a learned scale to the weights, resampled in each pass; none in eval mode."""

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__(inputs, outputs)
        self.is_noisy = std > 0
        if self.is_noisy:
            self.weight_scale = nn.Parameter(torch.full_like(self.weight, std / math.sqrt(inputs)))
            self.bias_scale = nn.Parameter(torch.full_like(self.bias, std / math.sqrt(inputs)))

    def forward(self, x: Tensor) -> Tensor:
        mean = compute_linear(x, self.weight, self.bias)
        if not (self.is_noisy and self.training):
            return mean
        noise = torch.randn(len(x), self.in_features + self.out_features, device=x.device)  # independent per row
        noise = noise.abs().sqrt_().copysign_(noise).to(mean.dtype)
        input_noise, output_noise = noise.split([self.in_features, self.out_features], 1)
        return mean + output_noise * compute_linear(input_noise * x, self.weight_scale, self.bias_scale)


class MotionConv2d(nn.Conv2d):
    """Convolves the three differences between four frames, and the contrast of the newest frame."""

    def __init__(self, *sizes: Any) -> None:
        super().__init__(*sizes)
        frames = torch.eye(self.in_channels)
        self.mix = nn.Buffer(torch.cat([6 * frames.diff(dim=0), 3 * frames[-1:]]))  # (channels, frames)

    def forward(self, x: Tensor) -> Tensor:
        weight = torch.einsum("ocyx,cf->ofyx", self.weight, self.mix)  # cheaper than mixing the frames
        weight = weight - 0.9 * weight.mean((1, 2, 3), keepdim=True)  # removes most of a patch's mean intensity
        return F.conv2d(x, weight, self.bias, self.stride)


class QNetwork(nn.Module):
    """uint8 frames (B, 4, height, width) to action values (B, actions): the means of distributions over `atoms`."""

    def __init__(self, args: Args, num_actions: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype = dtype  # of the hidden layers' arithmetic; the weights and the output stay float32
        first_layer = MotionConv2d if args.motion else nn.Conv2d
        if args.network == "nature":
            convolutions = [first_layer(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
            features, width = 3136, 512
        elif args.network == "data-efficient":  # van Hasselt et al. (2019); ignores the last 9 rows and columns
            convolutions = [first_layer(4, 32, 5, 5), nn.Conv2d(32, 64, 5, 5)]
            features, width = 576, 256
        else:
            convolutions = [first_layer(4, 32, 3, 3), nn.Conv2d(32, 32, 4, 2)]
            features, width = 1152, 128
        linear = partial(NoisyLinear, std=args.noisy_std)
        self.convolutions = nn.ModuleList(convolutions)
        self.hidden = linear(features, 2 * width)  # two streams, side by side
        self.norm = nn.LayerNorm(2 * width) if args.network == "small" else nn.Identity()
        self.actions = linear(width, num_actions * args.n_atoms)
        self.value = linear(width, args.n_atoms)
        self.atoms = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.n_atoms))

    def compute_logits(self, obs: Tensor) -> Tensor:
        """Return the logits of each action's distribution: (B, actions, atoms)."""
        x = obs.contiguous(memory_format=torch.channels_last).to(self.dtype, copy=True).div_(255)
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            for convolution in self.convolutions:
                x = convolution(x).relu_()
            x = self.hidden(x.flatten(1)).float()
        value_features, action_features = self.norm(x).relu_().chunk(2, 1)
        value = self.value(value_features)[:, None]  # (B, 1, atoms)
        advantages = self.actions(action_features).unflatten(1, (-1, len(self.atoms)))  # (B, actions, atoms)
        return value - advantages.mean(1, keepdim=True) + advantages

    def forward(self, obs: Tensor) -> Tensor:
        return self.compute_logits(obs).softmax(2) @ self.atoms


def project_distribution(probs: Tensor, returns: Tensor, discounts: Tensor, atoms: Tensor) -> Tensor:
    """Return the distribution (B, atoms) of returns + discounts * atoms, each split between its nearest two atoms."""
    last = len(atoms) - 1
    values = returns[:, None] + discounts[:, None] * atoms  # (B, atoms)
    positions = ((values - atoms[0]) / (atoms[last] - atoms[0]) * last).clamp(0, last)
    distances = (positions[:, :, None] - torch.arange(len(atoms), device=atoms.device)).abs_()  # (B, atoms, atoms)
    return (probs[:, None] @ (1 - distances).relu_()).squeeze(1)  # unlike scatter_add, deterministic on a GPU


def compute_td_loss(agent: Agent, batch: Batch[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the sampled actions' Q-values and the priorities. On a GPU this runs inside a `CudaGraph`."""
    args, q_network, atoms = agent.args, agent.q_network, agent.q_network.atoms
    obs, next_obs = (shift_randomly(stacks, args.random_shift) for stacks in (batch.obs, batch.next_obs))
    rows = torch.arange(len(obs), device=obs.device)
    with torch.no_grad():
        next_probs = agent.target_network.compute_logits(next_obs).softmax(2)  # (B, actions, atoms)
        next_actions = (q_network(next_obs) if args.double else next_probs @ atoms).argmax(1)  # (B,)
        td_target = project_distribution(next_probs[rows, next_actions], batch.returns, batch.discounts, atoms)
    log_probs = q_network.compute_logits(obs)[rows, batch.actions].log_softmax(1)  # (B, atoms)
    cross_entropy = -(td_target * log_probs).sum(1)  # (B,)
    return (batch.weights * cross_entropy).mean(), log_probs.detach().exp() @ atoms, cross_entropy.detach()


def shift_randomly(stacks: Tensor, pixels: int) -> Tensor:
    """Shift each stack of four frames by its own random offset, with edge padding (Kostrikov et al., 2020)."""
    if not pixels:
        return stacks
    count, depth, height, width = stacks.shape
    x = stacks.permute(0, 2, 3, 1).contiguous().view(torch.int32).view(-1, width)  # a pixel's four frames as one number
    x = torch.cat([x[:, :1].expand(-1, pixels), x, x[:, -1:].expand(-1, pixels)], 1)
    down, right = torch.randint(2 * pixels + 1, (2, count, 1), device=x.device)
    rows = (torch.arange(height, device=x.device) + down - pixels).clamp(0, height - 1)  # (B, height)
    starts = (torch.arange(count, device=x.device)[:, None] * height + rows) * x.shape[1] + right
    x = x.flatten().unfold(0, width, 1).index_select(0, starts.flatten())  # copies whole rows, which is fast
    return x.view(torch.uint8).view(count, height, width, depth).permute(0, 3, 1, 2)


def run_training_loop(agent: Agent, run: Run, replay: ReplayBuffer, stack: ExitStack) -> None:
    args = agent.args
    stack.callback(run.write_scalars)
    envs = AtariEnvs(args, stack.enter_context(closing(make_vector_env(args, args.num_envs))), agent.rng)
    replay.add(envs.obs[:, -1], envs.actions, envs.rewards, envs.terminated, envs.episode_start)
    while agent.step < args.total_timesteps and not run.stop_signals:
        get_actions = agent.select_actions_async(envs.obs)
        steps = range(agent.step + 1, min(agent.step + args.num_envs, args.total_timesteps) + 1)
        for agent.step in steps:
            if agent.step > args.learning_starts:
                if agent.step % args.train_frequency == 0 and len(replay):
                    for _ in range(args.gradient_steps):
                        agent.update_network(replay)
                if agent.step % args.target_network_frequency == 0:
                    agent.update_target_network()
                if is_evaluation_due(agent):
                    evaluate_policy(agent, run)
            if agent.step % args.log_frequency == 0:
                schedules = {"charts/epsilon": agent.get_epsilon(), "charts/beta": agent.get_beta()}
                run.log_metrics(schedules | agent.metrics, replay)
            if agent.step == steps[len(steps) // 2]:  # a GPU now has updates queued, and the rest overlap the envs
                envs.send(get_actions())
        run.write_scalars(delay_steps=args.num_envs)
        run.update_thread_count()
        envs.recv()
        replay.add(envs.obs[:, -1], envs.actions, envs.rewards, envs.terminated, envs.episode_start)
        agent.update_priorities(replay, delay_steps=args.num_envs if agent.device.type == "cuda" else 0)
        run.end_iteration(replay, zip(envs.returns[envs.done], envs.lengths[envs.done], strict=True))
    agent.update_priorities(replay)


class Agent:
    # A checkpoint holds every attribute that is not named here.
    transient = ("args", "device", "dtype", "metrics", "pending_errors", "acting_graph", "eval_graph", "training_graph")

    def __init__(self, args: Args) -> None:
        seed_everything(args.seed)
        self.args = args
        self.rng = np.random.default_rng(args.seed)
        self.step = self.eval_steps = 0
        self.schedule_steps = args.total_timesteps  # extending a run does not stretch its schedules
        self.metrics: dict[str, Tensor] = {}  # of the last gradient step, on the device
        self.pending_errors: list[tuple[int, np.ndarray, Callable]] = []  # (step, ids, get_priorities)
        self.device, self.dtype = configure_device(args)
        with make_env(args) as env:
            self.num_actions = int(env.action_space.n)
        self.q_network = QNetwork(args, self.num_actions, self.dtype)
        self.q_network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.target_network = self.make_target_network()
        self.optimizer = make_optimizer(self.q_network, args, capturable=self.device.type == "cuda")
        self.capture_graphs()

    def make_target_network(self) -> QNetwork:
        network = copy.deepcopy(self.q_network).requires_grad_(False)  # in training mode, for its noise
        network.hidden.to(self.dtype if self.args.tau == 1 else torch.float32)  # soft updates need float32
        return network

    def capture_graphs(self) -> None:
        """Call this again after replacing a network or the optimizer."""
        self.acting_graph = CudaGraph(self.compute_q_values, self.device, self.args.compile)
        self.eval_graph = CudaGraph(self.compute_q_values, self.device, self.args.compile)
        self.training_graph = CudaGraph(self.train_on_batch, self.device, self.args.compile)

    def get_learning_rate(self, step: int) -> float:
        fraction = np.interp(step, [0, self.schedule_steps], [1, self.args.end_lr_fraction])
        return self.args.learning_rate * float(fraction)

    def get_epsilon(self) -> float:
        decay_steps = self.args.exploration_fraction * self.schedule_steps
        epsilon = np.interp(self.step, [0, decay_steps], [self.args.start_e, self.args.end_e])
        return 0.0 if self.args.noisy_std else float(epsilon)

    def get_beta(self) -> float:
        initial = self.args.prioritized_replay_beta
        return min(initial + (1 - initial) / self.schedule_steps * self.step, 1.0)

    @torch.no_grad()
    def compute_q_values(self, obs: Tensor) -> Tensor:
        return self.q_network(obs)

    def select_actions_async(self, obs: np.ndarray) -> Callable[[], np.ndarray]:
        if self.step < self.args.learning_starts and not self.args.load_model:
            return partial(self.rng.integers, self.num_actions, size=len(obs))
        get_q_values, epsilon = copy_to_host_async(self.acting_graph(torch.from_numpy(obs))), self.get_epsilon()
        return lambda: sample_epsilon_greedy(get_q_values(), epsilon, self.rng)

    def update_network(self, replay: ReplayBuffer) -> None:
        set_learning_rate(self.optimizer, self.get_learning_rate(self.step))
        batch = sample_batch(replay, self.args.batch_size, self.device, beta=self.get_beta())
        self.metrics, priorities = self.training_graph(*batch)
        self.pending_errors.append((self.step, batch.ids.numpy(), copy_to_host_async(priorities)))

    def update_priorities(self, replay: ReplayBuffer, delay_steps: int = 0) -> None:
        """Store the priorities that are at least `delay_steps` old. A fixed delay keeps GPU runs reproducible."""
        while self.pending_errors and self.pending_errors[0][0] <= self.step - delay_steps:
            step, ids, get_priorities = self.pending_errors.pop(0)
            if not np.isfinite(priorities := get_priorities()).all():
                sys.exit(f"error: the loss is not finite at step {step}")
            replay.update_priorities(ids, priorities + self.args.prioritized_replay_eps)

    def train_on_batch(self, *tensors: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        self.optimizer.zero_grad()
        loss, q_values, priorities = compute_td_loss(self, Batch(*tensors))
        loss.backward()
        metrics = {"losses/td_loss": loss.detach(), "losses/q_values": q_values.mean()}
        if self.args.max_grad_norm:
            gradients = [weight.grad for weight in self.q_network.parameters() if weight.grad is not None]
            norm = metrics["losses/grad_norm"] = nn.utils.get_total_norm(gradients)
            if norm.is_cuda or norm + 1e-6 > self.args.max_grad_norm:  # a CPU skips the multiplication by 1
                nn.utils.clip_grads_with_norm_(self.q_network.parameters(), self.args.max_grad_norm, norm)
        self.optimizer.step()
        return metrics, priorities

    def update_target_network(self) -> None:
        online_state, tau = self.q_network.state_dict(), self.args.tau  # parameters and buffers
        for target, online in zip(self.target_network.state_dict().values(), online_state.values(), strict=True):
            target.copy_(target.lerp(online, tau) if tau < 1 and target.is_floating_point() else online)


def sample_epsilon_greedy(q_values: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    num_envs, num_actions = q_values.shape
    return np.where(rng.random(num_envs) < epsilon, rng.integers(num_actions, size=num_envs), q_values.argmax(1))


def make_optimizer(network: nn.Module, args: Args, capturable: bool) -> torch.optim.Optimizer:
    weights = network.parameters()
    if args.optimizer == "adam":
        options: Any = {"eps": args.adam_eps, "weight_decay": args.weight_decay}
        return torch.optim.AdamW(weights, args.learning_rate, **options, fused=True, capturable=capturable)
    eps = 0.1 / args.batch_size  # closest to DeepMind's 0.01, which is inside the square root and for a summed loss
    return torch.optim.RMSprop(weights, args.learning_rate, alpha=0.95, eps=eps, centered=True, capturable=capturable)


def make_replay_buffer(args: Args) -> ReplayBuffer:
    options: Any = {"num_envs": args.num_envs, "n_step": args.n_step, "gamma": args.gamma, "seed": args.seed}
    options["alpha"] = args.prioritized_replay_alpha if args.prioritized_replay else 0
    return ReplayBuffer(args.buffer_size, args.obs_shape[1:], stack=args.obs_shape[0], **options)


# ---- Environments
WRAPPERS: list[Callable[[gym.Env], gym.Env]] = []  # applied to each env's grayscale frames, before frame stacking
ALE_OPTIONS = {"game", "frameskip", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


class AtariEnvs:
    """A vector env with next-step autoreset: the step after `done` ignores its action and sets `episode_start`."""

    def __init__(self, args: Args, vector_env: Any, rng: np.random.Generator) -> None:
        meanings = inspect_env(args.env_id).unwrapped.get_action_meanings() if is_atari(args) else []
        self.fire_action = meanings.index("FIRE") if args.fire and "FIRE" in meanings else None
        self.life_loss, self.clip_rewards = args.life_loss, args.clip_rewards
        self.vector_env, self.is_async = vector_env, isinstance(vector_env, ale_py.AtariVectorEnv)
        seeds = rng.integers(2**31, size=vector_env.num_envs)
        self.obs, self.info = vector_env.reset(seed=seeds if self.is_async else seeds.tolist())
        self.actions, self.rewards, self.returns, self.lengths = np.zeros((4, len(seeds)), np.int64)
        self.terminated = self.done = np.zeros(len(seeds), bool)
        self.episode_start = self.life_start = np.ones(len(seeds), bool)

    def send(self, actions: np.ndarray) -> None:
        self.actions = actions if self.fire_action is None else np.where(self.life_start, self.fire_action, actions)
        if self.is_async:
            self.vector_env.send(self.actions)

    def recv(self) -> None:
        """Finish the step. `rewards` and `terminated` (includes life loss) are for training; `returns` are raw."""
        previous_lives = self.info.get("lives", 0)
        result = self.vector_env.recv() if self.is_async else self.vector_env.step(self.actions)
        self.obs, raw_rewards, terminated, truncated, self.info = result
        life_lost = (self.info.get("lives", 0) > 0) & (self.info.get("lives", 0) < previous_lives)
        self.episode_start, self.done = self.done, terminated | truncated
        self.life_start = self.episode_start | life_lost
        self.rewards = np.sign(raw_rewards) if self.clip_rewards else raw_rewards
        self.terminated = terminated | (life_lost & self.life_loss)
        self.returns = np.where(self.episode_start, 0, self.returns + raw_rewards)
        self.lengths = self.info.get("episode_frame_number", np.where(self.episode_start, 0, self.lengths + 1))


class SyncVectorEnv(gym.vector.SyncVectorEnv):  # its base class fails on info values that it cannot batch
    def _add_info(self, infos: dict[str, Any], info: dict[str, Any], index: int) -> dict[str, Any]:
        names = [name for name in ("lives", "episode_frame_number") if isinstance(info.get(name), int | np.integer)]
        return super()._add_info(infos, {name: info[name] for name in names}, index)


@cache
def inspect_env(env_id: str, **render_options: Any) -> Any:
    """Return a closed env, for its spec and spaces. With `render_options`, check that it renders."""
    sys.path += {os.getcwd()} - set(sys.path)  # for the module in an id such as my_envs:Mine-v0
    for entry in [] if env_id in gym.registry else entry_points(group="gymnasium.envs", name=env_id.split("/")[0]):
        entry.load()()  # registers the ids of a package such as MinAtar
    with gym.make(env_id, disable_env_checker=True, **render_options) as env:
        if render_options and env.reset(seed=0) and np.ndim(env.render()) != 3:  # type: ignore[arg-type]
            raise ValueError("--capture-video requires render_mode='rgb_array'")
        return env


def is_atari(args: Args) -> bool:
    return isinstance(inspect_env(args.env_id).unwrapped, ale_py.AtariEnv)


def get_sticky_probability(args: Args) -> float:
    default = inspect_env(args.env_id).spec.kwargs.get("repeat_action_probability", 0.25) if is_atari(args) else 0.0
    return default if args.sticky_actions is None else args.sticky_actions


def make_vector_env(args: Args, num_envs: int, max_frames: int = 108_000, render: bool = False) -> Any:
    """Use ALE's multithreaded C++ vector env, unless it would ignore a wrapper or an option of `env_id`."""
    env, spec = inspect_env(args.env_id), inspect_env(args.env_id).spec
    is_wrapped = WRAPPERS or spec.additional_wrappers or spec.max_episode_steps
    if is_wrapped or type(env.unwrapped) is not ale_py.AtariEnv or spec.kwargs.keys() - ALE_OPTIONS:
        options: Any = {"render_mode": "rgb_array"} if render else {}
        return SyncVectorEnv([partial(make_env, args, max_frames, **options)] * num_envs)
    stack, height, width = (1, *env.observation_space.shape[:2]) if render else args.obs_shape
    options = spec.kwargs | {"stack_num": stack, "img_height": height, "img_width": width, "grayscale": not render}
    options |= {"frameskip": 4, "repeat_action_probability": get_sticky_probability(args)}
    options["max_num_frames_per_episode"] = min(max_frames, options.get("max_num_frames_per_episode", max_frames))
    options["reward_clipping"] = options["use_fire_reset"] = False  # AtariEnvs does both
    return ale_py.AtariVectorEnv(num_envs=num_envs, num_threads=min(num_envs, THREAD_COUNT), **options)


def make_env(args: Args, max_frames: int = 108_000, **options: Any) -> Any:
    spec, sticky_probability = inspect_env(args.env_id).spec, get_sticky_probability(args)
    if is_atari(args):
        if spec.max_episode_steps:  # convert the id's limit from steps to frames
            options["max_episode_steps"] = int(spec.max_episode_steps * np.mean(spec.kwargs.get("frameskip", 4)))
        env = gym.make(args.env_id, frameskip=1, repeat_action_probability=sticky_probability, **options)
        env = gym.wrappers.AtariPreprocessing(env, screen_size=args.obs_shape[:0:-1])
    else:
        env = gym.wrappers.ResizeObservation(wrap_grayscale(gym.make(args.env_id, **options)), args.obs_shape[1:])
        env = gym.wrappers.StickyAction(env, sticky_probability) if sticky_probability else env
    for wrapper in WRAPPERS:
        env = wrapper(env)
    env = gym.wrappers.TimeLimit(env, max_frames // 4)
    return gym.wrappers.FrameStackObservation(env, args.obs_shape[0], padding_type="zero")


def wrap_grayscale(env: Any) -> gym.Env:
    """Convert observations to grayscale, and actions to zero-based. Each binary channel gets its own intensity."""
    space, actions = env.observation_space, env.action_space
    if not (isinstance(space, Box) and len(space.shape) in (2, 3) and space.is_bounded() and type(actions) is Discrete):
        raise ValueError(f"expected a bounded 2-D or 3-D Box and Discrete actions, got {space} and {actions}")
    channels_first = len(space.shape) == 3 and space.shape[0] < min(space.shape[1:])
    channel_count = np.atleast_3d(space.low).shape[0 if channels_first else 2]
    low, high = np.float32(space.low.min()), np.float32(space.high.max())
    is_binary = space.dtype.kind != "f" and high - low == 1
    is_color = channel_count == 3 or (space.shape[2:] == (4,) and space.dtype == np.uint8 and not is_binary)
    if not (channel_count == 1 or is_color or is_binary):
        raise ValueError(f"channels must be grayscale, RGB, uint8 RGBA (last axis), or bool, got {space}")

    def convert_image(image: np.ndarray) -> np.ndarray:
        image = 255 / (high - low) * (np.atleast_3d(np.moveaxis(image, 0, -1) if channels_first else image) - low)
        intensities = np.arange(1, channel_count + 1) / channel_count
        gray = image[..., :3] @ [0.299, 0.587, 0.114] if is_color else (image * intensities).max(2)
        return gray.round().astype(np.uint8)

    env = gym.wrappers.TransformAction(env, lambda action: int(actions.start + action), Discrete(actions.n))
    return gym.wrappers.TransformObservation(env, convert_image, Box(0, 255, convert_image(space.low).shape, np.uint8))


# ---- Evaluation
def is_evaluation_due(agent: Agent) -> bool:
    """By default a periodic evaluation is skipped while evaluation steps exceed 5% of training steps."""
    args = agent.args
    frequency = 100_000 if args.eval_frequency is None else args.eval_frequency
    within_budget = args.eval_frequency is not None or agent.eval_steps <= 0.05 * (agent.step - args.learning_starts)
    return frequency > 0 and agent.step % frequency == 0 and agent.step < args.total_timesteps and within_budget


def evaluate_policy(agent: Agent, run: Run, capture_video: bool = False) -> None:
    """Run each episode in its own env and to its end, so that the mean is not biased toward short episodes."""
    args = agent.args
    episode_count = args.eval_episodes or min(max(args.total_timesteps // 100_000, 1), 10)
    with run.evaluation_mode() as rng:
        while len(run.eval_envs) < episode_count:
            run.eval_envs.append(run.enter_context(closing(make_vector_env(args, 1, args.eval_max_frames))))
        agent.eval_steps += 1000 * episode_count * (agent.device.type == "cuda")  # the cost of resets, in steps
        envs = [AtariEnvs(args, vector_env, rng) for vector_env in run.eval_envs]
        trajectories: list[list[tuple]] = [[] for _ in envs]  # (max Q, reward, terminated, action) per step
        while active_envs := [env for env in envs if not env.done[0]]:
            if run.stop_signals:
                return
            run.update_thread_count(reserved_cores=len(active_envs) - 1)  # for the emulators
            padding = envs[len(active_envs) :] if agent.eval_graph.enabled else []  # a graph's shapes are fixed
            obs = torch.from_numpy(np.concatenate([env.obs for env in active_envs + padding]))
            q_values = agent.eval_graph(obs).cpu().numpy()[: len(active_envs)]
            for env, action in zip(active_envs, sample_epsilon_greedy(q_values, args.eval_epsilon, rng), strict=True):
                env.send(np.array([action]))
            for env, value in zip(active_envs, q_values.max(1).tolist(), strict=True):
                env.recv()
                trajectories[envs.index(env)].append((value, env.rewards.item(), env.terminated.item(), env.actions))
            agent.eval_steps += len(obs) * (2 if agent.device.type == "cuda" else 1)  # a GPU trains on more envs
    protocol = {"epsilon": args.eval_epsilon, "max_frames": args.eval_max_frames, "noop_max": 30 * is_atari(args)}
    protocol |= {"sticky_actions": get_sticky_probability(args), "fire_on_new_life": envs[0].fire_action is not None}
    max_steps = min(args.eval_max_frames // 4, inspect_env(args.env_id).spec.max_episode_steps or np.inf)
    values = compute_mean_values(trajectories, args.gamma, max_steps)
    run.save_evaluation([float(env.returns[0]) for env in envs], trajectories, values, protocol)
    run.write_scalars()
    if capture_video:
        fps = 15 if is_atari(args) else inspect_env(args.env_id).metadata.get("render_fps", 30)
        run.save_video(render_episode(args, [action for *_, action in trajectories[0]]), fps)


def render_episode(args: Args, actions: list[np.ndarray]) -> Iterator[np.ndarray]:
    with closing(make_vector_env(args, 1, args.eval_max_frames, render=True)) as vector_env:
        is_async = AtariEnvs(args, vector_env, np.random.default_rng([args.seed, 1])).is_async  # seeds it as episode 0
        for obs, *_ in map(vector_env.step, actions):
            yield obs[0, 0] if is_async else vector_env.render()[0]


def compute_mean_values(trajectories: list[list[tuple]], gamma: float, max_steps: float) -> dict[str, float]:
    """Mean predicted value and discounted return, over states where truncation hides at most 1% of the return."""
    truncated_lengths = [len(trajectory) for trajectory in trajectories if not trajectory[-1][2]]
    max_steps = min([max_steps, *truncated_lengths])  # an env may have an undeclared time limit
    pairs = []
    for trajectory in trajectories:
        actual = 0.0
        for step, (predicted, reward, terminated, _) in reversed(list(enumerate(trajectory))):
            actual = reward + (0 if terminated else gamma * actual)
            if gamma ** (max_steps - step) <= 0.01 or (gamma == 1 and not truncated_lengths):
                pairs.append([predicted, actual])
    return dict(zip(["predicted_value", "actual_value"], np.mean(pairs, 0), strict=True)) if pairs else {}


# ---- Device
def configure_device(args: Args) -> tuple[torch.device, torch.dtype]:
    """Set process-wide performance options. Return the device, and the dtype of the hidden layers."""
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")  # TF32, as in convolutions
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.benchmark = not args.torch_deterministic
    torch.set_flush_denormal(True)  # Adam moments of dead units decay to denormals, which are slow on CPUs
    if sys.platform == "linux":  # make glibc retain freed memory, to avoid page faults in every update
        ctypes.CDLL(None).mallopt(-1, 2**29)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
    auto_precision = "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"
    return device, torch.bfloat16 if args.precision.replace("auto", auto_precision) == "bf16" else torch.float32


def compute_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F.linear. For large float32 CPU layers it runs as a 1x1 convolution, which has faster kernels."""
    if not x.is_cpu or x.dtype != torch.float32 or x.dim() != 2 or len(x) < 8 or weight.numel() < 2**20:
        return F.linear(x, weight, bias)
    image = weight[None, None].permute(0, 3, 1, 2)  # (1, inputs, 1, outputs), a channels-last view
    y = F.conv2d(image, x[:, :, None, None], dilation=2)[0, :, 0]  # dilation=1 selects a slow single-thread kernel
    return y.contiguous() + bias.to(y.dtype)


def sample_batch(replay: ReplayBuffer, batch_size: int, device: torch.device, **options: Any) -> Batch[Tensor]:
    """Channels-last, and pinned for a GPU. PyTorch reuses a pinned block only after its upload has finished."""
    empty = partial(torch.empty, batch_size, pin_memory=device.type == "cuda")
    stacks = partial(empty, replay.stack, *replay.frame_shape, dtype=torch.uint8, memory_format=torch.channels_last)
    batch = Batch(stacks(), stacks(), empty(dtype=torch.int64), empty(), empty(), empty(), empty(dtype=torch.int64))
    num_threads = min(THREAD_COUNT, 4) if device.type == "cuda" else 1
    replay.sample(batch_size, out=Batch(*(tensor.numpy() for tensor in batch)), num_threads=num_threads, **options)
    return batch


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """Write it in place to a tensor, which a CUDA graph reads. Parameter groups keep the ratios of their rates."""
    for group in optimizer.param_groups:
        if "lr_ratio" not in group and not torch.is_tensor(group["lr"]):
            group["lr_ratio"], weight = group["lr"] / optimizer.defaults["lr"], group["params"][0]
            group["lr"] = weight.new_empty((), dtype=torch.double if weight.is_cpu else torch.float)
        elif getattr(group["lr"], "_version", -1) != group.get("lr_version"):
            sys.exit("error: the optimizer's lr was modified outside set_learning_rate; edit Agent.get_learning_rate")
        group["lr_version"] = group["lr"].fill_(learning_rate * group["lr_ratio"])._version


def copy_to_host_async(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Return a function that waits for this copy alone, and not for work queued after it."""
    host_tensor = tensor.detach().float().to("cpu", non_blocking=True, copy=True)
    event = torch.cuda.current_stream().record_event() if tensor.is_cuda else None
    return lambda: (event and event.synchronize()) or host_tensor.numpy()


class CudaGraph:
    """Runs `function` eagerly three times, then captures it and replays the graph. Python numbers and branches are
    frozen at capture, .item() fails, and each call overwrites the previous output. --no-compile disables this."""

    def __init__(self, function: Callable[..., Any], device: torch.device, enabled: bool) -> None:
        self.function, self.device = function, device
        self.enabled = enabled and device.type == "cuda"
        self.call_count = 0
        warnings.filterwarnings("ignore", ".*capturable=True")  # raised by the optimizer in eager calls

    def __call__(self, *tensors: Tensor) -> Any:
        if not self.enabled:
            return self.function(*(tensor.to(self.device, non_blocking=True) for tensor in tensors))
        self.call_count += 1
        if self.call_count == 1:
            self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            self.inputs = [torch.empty_like(tensor, device=self.device) for tensor in tensors]
        for destination, tensor in zip(self.inputs, tensors, strict=True):
            destination.copy_(tensor.pin_memory(), non_blocking=True)
        if self.call_count <= 3:  # lazy library initialization cannot be captured
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.output = self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return self.output
        if self.call_count == 4:
            gc.collect()  # destroying another graph during capture invalidates the capture
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.output = self.function(*self.inputs)
        self.graph.replay()
        return self.output


# ---- Checkpoints and logging
@contextmanager
def exit_on_error(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        sys.exit(f"error: {context}: {' '.join(str(error).split())}")


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def load_torch_data(data: bytes) -> Any:
    if zipfile.ZipFile(io.BytesIO(data)).testzip():  # torch.load does not verify checksums
        raise ValueError("CRC mismatch")
    numpy_types: Any = [np.ndarray, np.dtype, np.empty(1).__reduce__()[0], np.int8().__reduce__()[0]]
    with torch.serialization.safe_globals(numpy_types + [type(np.dtype(code)) for code in "?bBhHiIlLqQefd"]):
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)


def read_json(path: Path) -> dict[str, Any]:
    with exit_on_error(f"cannot load {path}"):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def read_stored_args(run_dir: str | None) -> dict[str, Any]:
    stored = read_json(Path(run_dir, "config.json").expanduser()).get("args") if run_dir else None
    return {name: value for name, value in (LEGACY_ARGS | stored).items() if hasattr(Args, name)} if stored else {}


def read_sources() -> dict[str, bytes]:
    """Return this script and the imported modules that are not libraries, by file name."""
    libraries = "site-packages", "dist-packages", os.path.dirname(os.__file__), "__main__", "dqn_tools", "dqn_extras"
    sources = {Path(__file__).name: Path(__file__).read_bytes()}
    for name, module in sys.modules.copy().items():
        path = str(getattr(module, "__dict__", {}).get("__file__"))
        if path.endswith(".py") and path != __file__ and not any(part in name + path for part in libraries):
            sources.setdefault(f"{name}.py", Path(path).read_bytes())
    return sources


class Run(ExitStack):  # one process's use of a run directory: its lock, config, checkpoints and logs
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent, args = agent, agent.args
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns()}".replace("/", "_").replace(":", "_")
        self.directory = Path(args.run_dir or f"runs/{name}").expanduser()
        self.stop_signals: list[int] = []  # polled by the loops, so that checkpoints fall between steps
        self.pending_scalars: list[tuple[str, Callable[[], np.ndarray], int]] = []
        self.eval_envs: list[Any] = []
        self.free_cores, self.cpu_sample = THREAD_COUNT, (-np.inf, 0.0)  # (time, other processes' CPU time)

    def get_agent_state(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the state of the named attributes, and the global random states."""
        state = {name: getattr(self.agent, name) for name in names if name not in self.agent.transient}
        for name, value in state.copy().items():
            if isinstance(value, np.random.Generator):
                state[name] = value.bit_generator.state
            elif isinstance(value, torch.optim.Optimizer):
                state[name], state[f"{name}.groups"] = value.state_dict().values()
            else:
                state[name] = value.state_dict() if hasattr(value, "state_dict") else value
                with exit_on_error(f"cannot save Agent.{name}; use tensors, arrays or built-in types, or `transient`"):
                    torch.save(state[name], data := io.BytesIO())
                    load_torch_data(data.getvalue())
        state["numpy_rng"] = [np.asarray(item).tolist() for item in np.random.get_state()]
        state |= {"torch_rng": torch.get_rng_state(), "python_rng": random.getstate()}
        return state | ({"cuda_rng": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})

    def set_agent_state(self, state: dict[str, Any]) -> None:
        """Tensors are restored in place. An attribute that `state` lacks keeps its value."""
        torch.set_rng_state(state.pop("torch_rng"))
        random.setstate(state.pop("python_rng", random.getstate()))
        np.random.set_state(tuple(state.pop("numpy_rng", np.random.get_state())))
        if (cuda_rng := state.pop("cuda_rng", None)) is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(cuda_rng)
        for name in filter(str.isidentifier, state):
            if isinstance(value := vars(self.agent).setdefault(name, state[name]), np.random.Generator):
                value.bit_generator.state = state[name]
            elif isinstance(value, torch.optim.Optimizer):
                groups = value.param_groups  # keep their device options and lr tensors, and restore only a float lr
                value.load_state_dict(value.state_dict() | {"state": state[name]})
                value.param_groups = groups
                for group, saved in zip(groups, state.get(f"{name}.groups", []), strict=False):
                    group["lr"] = group["lr"] if torch.is_tensor(saved["lr"]) else saved["lr"]
            elif hasattr(value, "state_dict"):
                value.load_state_dict(state[name])
            elif tree_all(torch.is_tensor, value) and tree_map(np.shape, value) == tree_map(np.shape, state[name]):
                tree_map(lambda tensor, saved: tensor.detach().copy_(saved), value, state[name])
            else:
                setattr(self.agent, name, state[name])

    def load_checkpoint(self, replay: ReplayBuffer) -> ReplayBuffer:
        """Lock the directory and restore the agent. Return the stored replay buffer if training needs it."""
        agent, args, directory = self.agent, self.agent.args, self.directory
        model_path, checkpoint_path = directory / "model.pt", directory / "checkpoint.pt"
        if args.load_model and not (model_path.exists() or checkpoint_path.exists()):
            self.load_model(Path(args.load_model).expanduser())
        with exit_on_error(f"cannot lock {directory}"):
            self.enter_context(FileLock(directory / ".lock", timeout=1))
        config = read_json(directory / "config.json")
        if "args" not in config and (config or any(directory.glob("*.p[ty]"))):
            sys.exit(f"error: --run-dir {directory} contains scripts, models or a config.json, but no run")
        config.setdefault("code", [{"file": path.name, "from_step": 0} for path in directory.glob("*.py")])
        evaluated_step = read_json(directory / "evaluation.json").get("step", 0)
        step = config.setdefault("step", evaluated_step or int(model_path.exists()))
        self.config, stored = config, Args(**read_stored_args(args.run_dir) or asdict(args))
        changed = {name: value for name, value in asdict(stored).items() if value != getattr(args, name)}
        if conflicts := {name: value for name, value in changed.items() if hasattr(Hyperparameters, name)}:
            sys.exit(f"error: {directory} was started with other hyperparameters: {conflicts}")
        if any(Path(entry["file"]).name != Path(__file__).name for entry in config["code"][-1:]):
            sys.exit(f"error: {directory} was started by {config['code'][-1]['file']}")
        has_files = model_path.exists() and ((directory / "video.mp4").exists() or not args.capture_video)
        is_repeat = changed.keys() <= {"run_dir", "total_timesteps"} and step >= stored.total_timesteps
        self.is_finished = has_files and is_repeat and evaluated_step == step >= args.total_timesteps
        with exit_on_error(f"cannot resume from {checkpoint_path}"):
            if step >= args.total_timesteps and not checkpoint_path.exists():
                agent.step = step
                self.load_model(model_path)
            elif step or checkpoint_path.exists():
                if (state := load_torch_data(checkpoint_path.read_bytes())).pop("version") != 1:
                    raise ValueError("expected format version 1")
                self.set_agent_state(state)
                if agent.step < args.total_timesteps:
                    return ReplayBuffer.load(directory / f"checkpoint-{agent.step}.replay")
        return replay

    def load_model(self, path: Path) -> None:
        with exit_on_error(f"cannot load {path}"):
            for network in self.agent.q_network, getattr(self.agent, "target_network", self.agent.q_network):
                network.load_state_dict(load_torch_data(path.read_bytes()))
            bounds = self.agent.q_network.atoms[[0, -1]].tolist()
            if not np.allclose(bounds, [self.agent.args.v_min, self.agent.args.v_max]):
                raise ValueError(f"its --v-min and --v-max are {bounds}")
        self.require_finite()

    def start(self) -> None:
        agent, args, directory, config = self.agent, self.agent.args, self.directory, self.config
        for number in signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                previous_handler = signal.signal(number, lambda received, _: self.stop_signals.append(received))
                self.callback(signal.signal, number, previous_handler)
        for path in [*directory.glob("evaluation.json"), *directory.glob("video.mp4")]:
            os.renames(path, directory / "earlier" / f"{time.time_ns()}-{path.name}")
        config["args"] = asdict(args) | {"total_timesteps": max(args.total_timesteps, agent.step)}
        config.setdefault("wandb_id", os.urandom(16).hex())
        prefix = f"code-{len(config['code'])}/" if config["code"] else ""
        if sources := read_sources() if agent.step < args.total_timesteps else {}:
            script, *modules = sources
            config["code"].append({"file": prefix + script, "from_step": agent.step, "modules": modules})
            config["versions"] = {package.name: package.version for package in distributions()}
            config |= {"device": str(agent.device), "dtype": str(agent.dtype), "schedule_steps": agent.schedule_steps}
        self.save_model_and_config()
        for name, source in sources.items():
            self.write_atomically(prefix + name, source)
        if args.track:
            names = {"project": args.wandb_project_name, "entity": args.wandb_entity, "name": directory.name}
            tracker = import_module("wandb").init(id=config["wandb_id"], resume="allow", sync_tensorboard=True, **names)
            self.enter_context(tracker).config.update(config["args"], allow_val_change=True)
        self.writer = self.enter_context(SummaryWriter(directory.resolve(), purge_step=agent.step + 1))
        rows = "".join(f"\n|{name}|`` {value} ``|" for name, value in asdict(args).items())
        self.writer.add_text("hyperparameters", f"|param|value|\n|-|-|{rows}", agent.step)
        print(f"Writing to {directory}, on {agent.device} in {agent.dtype}", file=sys.stderr)
        options: Any = {"mininterval": 0.5 if sys.stderr.isatty() else 60, "miniters": 1, "disable": False}
        self.bar = self.enter_context(tqdm(initial=agent.step, total=args.total_timesteps, unit="step", **options))
        self.callback(torch.set_num_threads, torch.get_num_threads())

    @contextmanager
    def evaluation_mode(self) -> Iterator[np.random.Generator]:
        """Put all networks in eval mode, and use random streams that are fixed and independent of training's."""
        generators = [name for name, value in vars(self.agent).items() if isinstance(value, np.random.Generator)]
        with ExitStack() as stack:
            stack.callback(self.set_agent_state, self.get_agent_state(generators))
            for module in nn.ModuleList(v for v in vars(self.agent).values() if isinstance(v, nn.Module)).modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            seed_everything(self.agent.args.seed + 1)
            yield np.random.default_rng([self.agent.args.seed, 1])

    def update_thread_count(self, reserved_cores: int = 0) -> None:
        """OpenMP threads spin while they wait, so use only the cores that were free in the last second."""
        if time.monotonic() > self.cpu_sample[0] + 1:
            cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(psutil.cpu_count())
            times = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
            other_time = sum(t.user + t.system + getattr(t, "nice", 0) for t in times) - time.process_time()
            busy_cores = (other_time - self.cpu_sample[1]) / (time.monotonic() - self.cpu_sample[0])
            max_threads = THREAD_COUNT if self.agent.device.type == "cpu" else 1  # one thread suffices to feed a GPU
            self.free_cores = min(round(len(cores) - busy_cores), max_threads)
            self.cpu_sample = time.monotonic(), other_time
        thread_count = max(1, self.free_cores - min(reserved_cores, self.free_cores // 2))
        if thread_count != torch.get_num_threads() and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(thread_count)

    def log_scalars(self, scalars: dict[str, Any]) -> None:
        """Tensors on a GPU are copied without waiting, and written in a later iteration."""
        for tag, value in scalars.items():
            self.pending_scalars.append((tag, copy_to_host_async(torch.as_tensor(value)), self.agent.step))

    def write_scalars(self, delay_steps: int = 0) -> None:
        while self.pending_scalars and self.pending_scalars[0][2] <= self.agent.step - delay_steps:
            tag, get_value, step = self.pending_scalars.pop(0)
            self.writer.add_scalar(tag, value := get_value().item(), step)
            if not np.isfinite(value):
                self.require_finite()

    def log_metrics(self, metrics: dict[str, Any], replay: ReplayBuffer) -> None:
        agent = self.agent
        if gradients := [weight.grad for weight in agent.q_network.parameters() if weight.grad is not None]:
            metrics = {"losses/grad_norm": nn.utils.get_total_norm(gradients)} | metrics
        self.log_scalars({"charts/SPS": (agent.step - self.bar.initial) / self.bar.format_dict["elapsed"]} | metrics)
        if (forecast := replay.forecast(agent.args.total_timesteps)).shortage:
            sys.exit(f"error: {forecast.shortage}; start a new run with --buffer-size {forecast.capacity}")
        sizes = f"replay buffer {replay.nbytes / 1e6:,.0f} of {forecast.nbytes / 1e6:,.0f} MB"
        self.bar.desc = sizes if agent.step > agent.args.learning_starts else f"warm-up, {sizes}"

    def end_iteration(self, replay: ReplayBuffer, episodes: Iterable[tuple]) -> None:
        """Log the (return, length) of the episodes that ended, and save a checkpoint if one is due."""
        step, args = self.agent.step, self.agent.args
        for episodic_return, length in episodes:
            self.log_scalars({"charts/episodic_return": episodic_return, "charts/episodic_length": length})
            self.bar.postfix = f"return {episodic_return:.1f}"
        self.bar.update(step - self.bar.n)
        if self.config["step"] < step - step % args.checkpoint_frequency and step < args.total_timesteps:
            self.save_checkpoint(replay)

    def save_evaluation(self, returns: list[float], trajectories: list, values: dict, protocol: dict) -> None:
        step, args, mean_return = self.agent.step, self.agent.args, np.mean(returns)
        self.log_scalars({f"eval/{name}": value for name, value in {"episodic_return": mean_return, **values}.items()})
        if step and mean_return >= self.config.get("best_evaluation", {}).get("mean_return", -np.inf):
            self.config["best_evaluation"] = {"step": step, "mean_return": mean_return}
            self.write_atomically("best_model.pt", self.get_weights())
            self.write_atomically("config.json", self.config)
        report = {"step": step, "mean_return": mean_return, "returns": returns, **values}
        report["episodes_cut_off"] = sum(not trajectory[-1][2] for trajectory in trajectories)
        self.write_atomically("evaluation.json", report | {"protocol": {"env_id": args.env_id, **protocol}})
        note = "" if args.eval_only or step >= args.learning_starts + args.train_frequency else ", during the warm-up"
        tqdm.write(f"Step {step}: mean return {mean_return:.1f} over {len(returns)} episodes{note}")

    @exit_on_error("the evaluation is saved, but video encoding failed")
    def save_video(self, frames: Any, fps: float) -> None:
        path = self.directory.resolve() / "video.partial.mp4"
        import_module("imageio.v3").imwrite(path, frames, plugin="FFMPEG", is_batch=True, fps=fps, macro_block_size=2)
        path.replace(self.directory / "video.mp4")

    def save_checkpoint(self, replay: ReplayBuffer) -> None:
        """The replay file is named by its step and written first, so renaming checkpoint.pt commits both."""
        self.require_finite()
        self.writer.flush()
        with exit_on_error("cannot save the replay buffer"):
            replay.save(self.directory / f"checkpoint-{self.agent.step}.replay")
        self.write_atomically("checkpoint.pt", self.get_agent_state(vars(self.agent)) | {"version": 1})
        self.save_model_and_config()

    def save_model_and_config(self) -> None:
        cleanrl_name = f"{self.agent.args.exp_name}.cleanrl_model"
        has_cleanrl_model = self.agent.args.save_model or (self.directory / cleanrl_name).exists()
        for name in ["model.pt", *[cleanrl_name] * has_cleanrl_model] if self.agent.step else []:
            self.write_atomically(name, self.get_weights())
        self.config["step"] = step = self.agent.step
        self.write_atomically("config.json", self.config)
        for path in set(self.directory.glob("checkpoint-*.replay*")) - {self.directory / f"checkpoint-{step}.replay"}:
            path.unlink()

    def get_weights(self) -> dict[str, Tensor]:
        self.require_finite()
        return {name: tensor.cpu().contiguous() for name, tensor in self.agent.q_network.state_dict().items()}

    def write_atomically(self, name: str, content: Any) -> None:
        (path := self.directory / name).parent.mkdir(exist_ok=True)
        with exit_on_error(f"cannot write {path}"), open(f"{path}.partial", "wb") as file:
            if path.suffix in (".json", ".py"):
                file.write(json.dumps(content, indent=2).encode() if path.suffix == ".json" else content)
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)

    def require_finite(self) -> None:
        if not all(weight.isfinite().all() for weight in self.agent.q_network.parameters()):
            sys.exit(f"error: the weights are not finite at step {self.agent.step}, and were not saved")


def check(args: Args) -> None:
    """Resolve the defaults that depend on the device or a stored run, and reject invalid arguments."""
    if args.v_min >= args.v_max:
        sys.exit(f"error: --v-min must be less than --v-max, got {args.v_min} and {args.v_max}")
    if args.weight_decay and args.optimizer != "adam":
        sys.exit("error: --weight-decay requires --optimizer adam")
    if (byte_count := args.batch_size * (400_000 + 12 * args.n_atoms**2)) > psutil.virtual_memory().total:
        sys.exit(f"error: --n-atoms and --batch-size need {byte_count // 10**9:,} GB, more than this machine's memory")
    if args.eval_only and not args.load_model:
        sys.exit("error: --eval-only requires --load-model")
    for package, extra in [("wandb", "track")] * args.track + [("imageio-ffmpeg", "video")] * args.capture_video:
        with exit_on_error(f"the `{extra}` extra is required"):
            version(package)
    with exit_on_error(f"--env-id {args.env_id!r}"):
        wrap_grayscale(inspect_env(args.env_id, **{"render_mode": "rgb_array"} if args.capture_video else {}))
    stored = read_stored_args(args.run_dir)
    args.num_envs = args.num_envs or stored.get("num_envs", 32 if args.cuda and torch.cuda.is_available() else 8)
    args.clip_rewards = stored.get("clip_rewards", is_atari(args)) if args.clip_rewards is None else args.clip_rewards
    with exit_on_error(f"--buffer-size {args.buffer_size}"):
        make_replay_buffer(args)


def train(args: Args) -> Path:
    """Restore the last checkpoint, train for the remaining steps, evaluate, and return the run directory."""
    check(args := replace(args))
    with Run(agent := Agent(args)) as run:
        run.get_agent_state(vars(agent))  # fail now if an attribute cannot be saved
        replay = run.load_checkpoint(make_replay_buffer(args))
        if run.is_finished:
            print(f"The run in {run.directory} finished at step {agent.step}. A larger --total-timesteps extends it.")
            return run.directory
        has_steps_left = agent.step < args.total_timesteps and not args.eval_only
        if has_steps_left and not agent.get_learning_rate(args.total_timesteps - 1):
            sys.exit(f"error: cannot extend the run: its learning rate decays to 0 at step {agent.schedule_steps}")
        run.start()
        if has_steps_left:
            with ExitStack() as stack:
                stack.callback(run.save_checkpoint, replay)  # on every exit, including an exception
                run_training_loop(agent, run, replay, stack)
        if not run.stop_signals:
            evaluate_policy(agent, run, args.capture_video)
    if run.stop_signals:
        print(f"Stopped at step {agent.step}. To resume, pass --run-dir {str(run.directory)!r}", file=sys.stderr)
        sys.exit(128 + run.stop_signals[0])
    return run.directory


if __name__ == "__main__":
    with exit_on_error("the arguments stored in --run-dir are invalid for this script"):
        defaults = Args(**read_stored_args(tyro.cli(Args, description=__doc__).run_dir))
    train(tyro.cli(Args, default=defaults))
