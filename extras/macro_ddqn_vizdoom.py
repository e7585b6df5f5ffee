"""Macro-actions on ViZDoom: Double DQN with an LSTM that predicts a sequence of actions from one observation.

`compute_td_loss` trains every position of a sequence on the return from there on. It requires the vizdoom extra.
Counts and frequencies are in steps: actions of four tics each, summed over the envs.

    python extras/macro_ddqn_vizdoom.py --env-id VizdoomBasic-v1
"""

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
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import asdict, fields, replace
from functools import cache, partial
from importlib import import_module, metadata, util
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryDirectory
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import gymnasium as gym
import joblib
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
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
    env_id: str = "VizdoomBasic-v1"  # any ViZDoom scenario with discrete actions
    seed: NonNegativeInt = 1  # seeds the weights, the envs, exploration and the replay buffer
    num_envs: Annotated[int, Field(ge=1, le=64)] = 8  # game processes; the updates per step do not change
    double: bool = True  # the online network selects the target's action; otherwise this is plain DQN
    exploration: Literal["egreedy", "softmax", "shifted-multinomial"] = "egreedy"  # see sample_exploration_actions
    start_e: UnitInterval = 1.0  # initial epsilon of egreedy
    end_e: UnitInterval = 0.05  # final epsilon of egreedy
    exploration_fraction: NonNegativeFloat = 0.3  # fraction of total_timesteps over which epsilon decays
    temperature: PositiveFloat = 10.0  # of softmax, in units of unscaled reward
    reward_scale: PositiveFloat = 0.01  # multiplies the training rewards, not the reported returns
    buffer_size: PositiveInt = 100_000  # replay buffer capacity, in steps
    learning_starts: NonNegativeInt = 1000  # steps before the first update; random unless --load-model
    train_frequency: PositiveInt = 4  # steps between updates
    gradient_steps: PositiveInt = 1  # gradient steps per update
    batch_size: Annotated[int, Field(ge=1, le=16384)] = 32  # transitions per gradient step
    gamma: UnitInterval = 0.99  # discount factor
    n_step: Annotated[int, Field(ge=1, le=1024)] = 5  # maximum length of an action sequence, and of the n-step return
    target_network_frequency: PositiveInt = 500  # steps between target network updates
    tau: Annotated[UnitInterval, Field(gt=0)] = 1.0  # Polyak averaging coefficient; 1 is a hard update
    loss: Literal["mse", "huber"] = "mse"  # loss function on the TD error
    learning_rate: PositiveFloat = 2.5e-4  # Adam's learning rate
    adam_eps: PositiveFloat = 1e-5  # added to Adam's denominator
    max_grad_norm: NonNegativeFloat = 0.0  # gradient clipping threshold; 0 disables clipping
    prioritized_replay: bool = False  # sample transitions by TD error instead of uniformly
    prioritized_replay_alpha: UnitInterval = 0.6  # sampling probability is proportional to priority ** alpha
    prioritized_replay_beta: UnitInterval = 0.4  # initial importance-sampling exponent; it is annealed to 1
    prioritized_replay_eps: PositiveFloat = 1e-6  # added to each priority, so that none is 0
    load_model: str | None = None  # path of the initial weights
    eval_only: bool = False  # evaluate --load-model without training
    obs_shape: ClassVar = 4, 60, 80  # stacked frames, height, width


@dataclass(config=VALIDATION)
class Args(Hyperparameters):
    total_timesteps: Annotated[int, Field(ge=1, le=2**62)] = 30_000  # training steps; increase it to extend a run
    run_dir: str | None = None  # directory to write to or resume from; None: a new one in runs/
    log_frequency: PositiveInt = 100  # steps between logged losses
    checkpoint_frequency: PositiveInt = 50_000  # steps between checkpoints
    eval_frequency: NonNegativeInt | None = None  # steps between evaluations; None: a fifth of the run; 0: final only
    eval_episodes: Annotated[int, Field(ge=1, le=65535)] | None = None  # a tenth if periodic; None: by run length
    eval_epsilon: UnitInterval = 0.0  # epsilon during evaluation
    eval_max_steps: PositiveInt = 27_000  # truncation limit of evaluation episodes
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
def initialize_weights(network: nn.Module) -> None:
    for weight in network.parameters():
        if weight.ndim > 1:
            nn.init.kaiming_normal_(weight)  # the signal vanishes with PyTorch's smaller default


class Sequential(nn.Sequential):
    """Five 3x3 convolutions and a dense layer, to 512 features."""

    def __init__(self) -> None:
        super().__init__()
        for (inputs, outputs), stride in zip(pairwise([4, 16, 32, 64, 128, 256]), [2, 2, 2, 1, 1], strict=True):
            self.extend([nn.Conv2d(inputs, outputs, 3, stride), nn.ReLU(inplace=True)])
        self.extend([nn.Flatten(), WideLinear(2560, 512), nn.ReLU(inplace=True)])
        initialize_weights(self)


class QNetwork(nn.Module):
    """Action values at each position of a sequence, given the initial frames and the previous actions."""

    def __init__(self, args: Args, num_actions: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype = dtype  # of the hidden layers' arithmetic in `forward`; the weights and the output stay float32
        self.start_token = num_actions  # the previous action at the first position
        self.hidden = Sequential()
        self.embedding = nn.Sequential(nn.Embedding(num_actions + 1, 100), nn.Linear(100, 100), nn.ReLU())
        self.code_gates = nn.Linear(512, 4 * 512)  # an LSTM split by input, so the frames' term is computed only once
        self.action_gates = nn.Linear(100, 4 * 512, bias=False)
        self.memory_gates = nn.Linear(512, 4 * 512, bias=False)
        self.value = nn.Linear(512, 1)
        self.actions = nn.Linear(512, num_actions)

    def encode(self, obs: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """uint8 frames (B, 4, 60, 80) to their term of the LSTM's gates (B, 2048)."""
        return self.code_gates(self.hidden(obs.contiguous(memory_format=torch.channels_last).to(dtype) / 255))

    def decode_step(self, code: Tensor, actions: Tensor, state: tuple) -> tuple[Tensor, tuple]:
        """Return the values (B, actions) after `actions` (B,), and the LSTM's (output, cell), which starts as ()."""
        gates = code + self.action_gates(self.embedding(actions))
        if state:
            gates = gates + self.memory_gates(state[0])
        input_gate, forget_gate, candidate, output_gate = gates.float().chunk(4, 1)
        cell = input_gate.sigmoid() * candidate.tanh()
        if state:
            cell = cell + forget_gate.sigmoid() * state[1]
        output = output_gate.sigmoid() * cell.tanh()

        with torch.autocast(code.device.type, enabled=False):
            value = self.value(output)
            advantages = self.actions(output)
        return value + advantages - advantages.mean(1, keepdim=True), (output, cell)

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Return the values (B, L + 1, actions) before the first of `actions` (B, L) and after each of them."""
        with torch.autocast(obs.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            code = self.encode(obs, self.dtype)
            state: tuple = ()
            outputs = []
            for previous_actions in F.pad(actions, (1, 0), value=self.start_token).unbind(1):
                q_values, state = self.decode_step(code, previous_actions, state)
                outputs.append(q_values)
        return torch.stack(outputs, 1)


def compute_td_loss(agent: Agent, batch: Batch[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the first actions' Q-values and the priorities. On a GPU this runs inside a `CudaGraph`."""
    with torch.no_grad():
        next_q = agent.target_network(batch.next_obs, batch.actions[:, :0])[:, 0]  # (B, actions), at the first position
        selector_q = agent.q_network(batch.next_obs, batch.actions[:, :0])[:, 0] if agent.args.double else next_q
        next_values = next_q.gather(1, selector_q.argmax(1, keepdim=True))  # (B, 1)
        td_target = batch.returns + batch.discounts * next_values  # (B, L): the return from each position on
    q_values = agent.q_network(batch.obs, batch.actions[:, :-1]).gather(2, batch.actions[..., None]).squeeze(2)
    mask = batch.weights > 0  # (B, L): false after the episode's end
    loss_function = F.huber_loss if agent.args.loss == "huber" else F.mse_loss
    weights = batch.weights / batch.weights.max()  # a prefetched batch is part of a larger sample
    loss = (weights * loss_function(q_values, td_target, reduction="none")).sum() / mask.sum().clamp(min=1)
    td_errors = ((td_target - q_values.detach()).abs() * mask).sum(1) / mask.sum(1)
    return loss, q_values[:, 0].detach(), td_errors


def run_training_loop(agent: Agent, envs: list[DoomEnv], replay: ReplayBuffer, run: Run) -> None:
    """Each iteration takes one step in every env. A GPU runs the updates that are due while the envs step."""
    args = agent.args
    add_to_replay(replay, envs, args.reward_scale)

    while agent.step < args.total_timesteps and not run.stop_signals:
        # Act. This is the only point at which the loop waits for a GPU, so logging after it is cheap.
        actions = agent.select_actions(envs)
        agent.update_priorities(replay)
        if agent.is_due(args.log_frequency):
            epsilon = agent.get_epsilon() if args.exploration == "egreedy" else 0.0
            run.logger.log_training(agent, replay, {"charts/epsilon": epsilon, "charts/beta": agent.get_beta()})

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

        # Step the envs, and store the newest frame of each. The replay buffer rebuilds the stacks.
        for env, action in zip(envs, actions, strict=True):
            if env.done:
                env.reset(int(agent.rng.integers(2**31)))
            else:
                env.step(action)
        add_to_replay(replay, envs, args.reward_scale)
        run.logger.log_episodes(agent.step, [(env.total_reward, len(env.actions)) for env in envs if env.done])

        # Evaluate and save
        if agent.step < args.total_timesteps:
            if agent.step > args.learning_starts and agent.is_due(get_eval_frequency(args)):
                evaluate_policy(agent, run)
            if agent.is_due(args.checkpoint_frequency):
                run.directory.save_checkpoint(agent, replay)
        run.thread_limiter.update()
    agent.update_priorities(replay)


class Agent:
    # A checkpoint holds every attribute that is not named here.
    transient = ("args", "device", "dtype", "metrics", "batches", "td_errors", "sequences", "training_graph")

    def __init__(self, args: Args) -> None:
        seed_everything(args.seed)
        self.args = args
        self.device, self.dtype = configure_device(args)
        self.rng = default_rng(args.seed)
        self.step = 0
        self.schedule_steps = args.total_timesteps  # extending a run does not stretch its schedules
        self.metrics: dict[str, Tensor] = {}  # of the last gradient step, on the device
        self.batches: list[Batch] = []  # prefetched to a GPU
        self.td_errors: list[tuple] = []  # (ids, errors) that are not yet stored as priorities
        self.sequences: dict[DoomEnv, list] = {}  # the rest of each env's action sequence
        self.usual_minimum = 0.0  # moving average of the lowest Q-value, for the shifted multinomial
        self.num_actions = check_scenario(args.env_id)

        self.q_network = QNetwork(args, self.num_actions, self.dtype)
        self.q_network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.target_network = copy_network(self)
        self.optimizer = make_optimizer(self.q_network, args, self.device)
        self.capture_graphs()

    def capture_graphs(self) -> None:
        """Call this again after replacing a network, the optimizer or its state."""
        functions = compile_functions(self, compute_td_loss, self.optimizer.step)
        self.training_graph = CudaGraph(self, partial(self.train_on_batch, *functions))

    def is_due(self, frequency: int) -> bool:
        """Whether the last iteration reached a multiple of `frequency`. 0 means never."""
        return frequency > 0 and self.step % frequency < self.args.num_envs

    def get_epsilon(self) -> float:
        decay_steps = self.args.exploration_fraction * self.schedule_steps
        return float(np.interp(self.step, [0, decay_steps], [self.args.start_e, self.args.end_e]))

    def get_beta(self) -> float:
        return float(np.interp(self.step, [0, self.schedule_steps], [self.args.prioritized_replay_beta, 1]))

    def select_actions(self, envs: list[DoomEnv]) -> list[int]:
        if self.step < self.args.learning_starts and not self.args.load_model:
            return self.rng.integers(self.num_actions, size=len(envs)).tolist()

        idle_envs = []
        for env in envs:
            has_actions_left = env.actions and self.sequences.get(env)  # a new episode discards the previous sequence
            if not env.done and not has_actions_left:
                idle_envs.append(env)

        if idle_envs:
            obs = np.array([env.obs for env in idle_envs])
            sequences = predict_action_sequences(self, self.q_network, obs, partial(sample_exploration_actions, self))
            self.sequences.update(zip(idle_envs, sequences, strict=True))
        return [0 if env.done else self.sequences[env].pop(0)[0] for env in envs]

    def prefetch_batches(self, replay: ReplayBuffer) -> None:
        """Upload the next iteration's batches while a GPU works on this iteration's."""
        args = self.args
        if self.device.type == "cuda" and self.metrics and not self.batches:
            update_count = args.num_envs / args.train_frequency * args.gradient_steps
            batch_count = math.ceil(min(update_count, 1024 / args.batch_size))
            batch = sample_batch(replay, args.batch_size * batch_count, self.device, beta=self.get_beta())
            self.batches = upload_and_split(batch, batch_count)

    def update_network(self, replay: ReplayBuffer) -> None:
        if self.training_graph.enabled and not self.metrics:
            tqdm.write("Compiling the update, which can take a minute")
        if self.batches:
            batch = self.batches.pop()
        else:
            batch = sample_batch(replay, self.args.batch_size, self.device, beta=self.get_beta())
        move_learning_rates(self.optimizer, self.device)
        self.metrics, td_errors = self.training_graph(*batch)
        self.td_errors.append((batch.ids.to(self.device, non_blocking=True), td_errors.clone()))

    def update_priorities(self, replay: ReplayBuffer) -> None:
        if not self.td_errors:
            return
        ids, errors = (torch.cat(parts).cpu().numpy() for parts in zip(*self.td_errors, strict=True))
        self.td_errors.clear()
        with add_error_context(f"the loss is not finite at step {self.step}"):
            replay.update_priorities(ids, errors + self.args.prioritized_replay_eps)

    def train_on_batch(self, compute_loss: Callable, step_optimizer: Callable, *tensors: Tensor) -> tuple:
        self.optimizer.zero_grad()
        loss, q_values, td_errors = compute_loss(self, Batch(*tensors))
        loss.backward()
        metrics = {"losses/td_loss": loss.detach(), "losses/q_values": q_values.mean()}
        if self.args.max_grad_norm:
            metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(self.q_network.parameters(), self.args.max_grad_norm)
        step_optimizer()
        return metrics, td_errors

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


def sample_exploration_actions(agent: Agent, q_values: np.ndarray) -> np.ndarray:
    """Sample an action for each row of `q_values` with the --exploration policy."""
    if agent.args.exploration == "egreedy":
        return sample_epsilon_greedy(q_values, agent.get_epsilon(), agent.rng)

    actions = []
    for row in q_values.astype(np.float64):
        if agent.args.exploration == "softmax":
            weights = np.exp((row - row.max()) / agent.args.reward_scale / agent.args.temperature)
        else:
            agent.usual_minimum = 0.95 * agent.usual_minimum + 0.05 * float(row.min())
            weights = row - min(agent.usual_minimum, row.min())
        weights = weights if weights.any() else np.ones(len(row))
        actions.append(agent.rng.choice(len(row), p=weights / weights.sum()))
    return np.array(actions)


@torch.no_grad()
def predict_action_sequences(agent: Agent, network: QNetwork, obs: np.ndarray, sample_actions: Callable) -> list[list]:
    """Return (action, max Q) pairs for each observation. A sequence ends before a position where max Q falls."""
    code = network.encode(torch.from_numpy(obs).to(agent.device))
    state: tuple = ()
    actions = np.full(len(obs), network.start_token)
    max_q = np.full(len(obs), -np.inf)
    is_active = np.ones(len(obs), bool)
    sequences: list[list] = [[] for _ in obs]

    for _ in range(agent.args.n_step):
        output, state = network.decode_step(code, torch.tensor(actions, device=agent.device), state)
        q_values = output.cpu().numpy()
        is_active[q_values.max(1) < max_q] = False
        if not is_active.any():
            break

        max_q = q_values.max(1)
        actions[is_active] = sample_actions(q_values[is_active])
        for row in np.flatnonzero(is_active):
            sequences[row].append((int(actions[row]), float(max_q[row])))
    return sequences


def copy_network(agent: Agent) -> QNetwork:
    """Return a frozen copy in eval mode. Storing its large layer in `agent.dtype` saves a cast in each pass."""
    network = copy.deepcopy(agent.q_network).requires_grad_(False).eval()
    for layer in network.modules():
        if isinstance(layer, WideLinear) and agent.args.tau == 1:  # soft updates need float32
            layer.to(agent.dtype)
    return network


def make_optimizer(network: nn.Module, args: Args, device: torch.device) -> Optimizer:
    on_gpu = device.type == "cuda"
    options: Any = {"capturable": on_gpu, "fused": not on_gpu, "foreach": on_gpu}
    return torch.optim.Adam(network.parameters(), args.learning_rate, eps=args.adam_eps, **options)


def make_replay_buffer(args: Args) -> ReplayBuffer:
    stack, *frame_shape = args.obs_shape
    return ReplayBuffer(
        args.buffer_size,
        frame_shape,
        stack=stack,
        num_envs=args.num_envs,
        n_step=args.n_step,
        gamma=args.gamma,
        alpha=args.prioritized_replay_alpha if args.prioritized_replay else 0,
        seed=args.seed,
    )


def add_to_replay(replay: ReplayBuffer, envs: list[DoomEnv], reward_scale: float) -> None:
    rows = [(env.obs[-1], env.action, env.reward * reward_scale, env.terminated, not env.actions) for env in envs]
    replay.add(*zip(*rows, strict=True))


# ---- Environments
TICS_PER_STEP = 4  # Doom runs at 35 tics per second


class DoomEnv:
    """An episode in progress. It applies the time limit itself, because ViZDoom's has no frame to bootstrap from."""

    def __init__(self, env: Any, seed: int) -> None:
        self.env = env
        self.max_tics = env.game.get_episode_timeout() or math.inf
        env.game.set_episode_timeout(0)
        self.reset(seed)

    def reset(self, seed: int) -> None:
        self.seed = seed
        self.actions: list[int] = []
        self.action = 0
        self.reward = 0.0
        self.total_reward = 0.0
        self.terminated = False
        self.done = False
        self.obs = np.zeros((4, 60, 80), np.uint8)
        self.observe(self.env.reset(seed=seed)[0])

    def step(self, action: int) -> None:
        tics_left = self.max_tics - TICS_PER_STEP * len(self.actions)
        self.env.frame_skip = min(TICS_PER_STEP, tics_left)
        observation, self.reward, self.terminated, _, _ = self.env.step(action)

        self.action = action
        self.actions.append(action)
        self.total_reward += self.reward
        self.done = self.terminated or tics_left <= TICS_PER_STEP
        self.observe(observation)

    def observe(self, observation: dict[str, np.ndarray]) -> None:
        """Write each game variable, such as health, to two of the frame's top rows as an intensity."""
        frame = resize_frame(observation["screen"])
        intensities = np.repeat(2 * observation.get("gamevariables", np.empty(0)), 2)[: len(frame) // 2]
        frame[: len(intensities)] = intensities.clip(0, 255)[:, None]
        self.obs = np.concatenate([self.obs[1:], frame[None]])


def resize_frame(screen: np.ndarray) -> np.ndarray:
    """Average each 2x2 block of a grayscale screen (120, 160, 1), to a frame (60, 80)."""
    rows = screen[::2, :, 0].astype(np.uint16) + screen[1::2, :, 0]
    return ((rows[:, ::2] + rows[:, 1::2]) // 4).astype(np.uint8)


@contextmanager
def start_game_process(env_id: str, resolution: str = "RES_160X120", screen_format: str = "GRAY8") -> Iterator[Any]:
    """Yield ViZDoom's env. Its game process ignores Ctrl-C, and exits with this process even after SIGKILL."""
    import_module("vizdoom.gymnasium_wrapper")  # registers the scenarios
    options: Any = {f"{name}_buffer_enabled": False for name in ("audio", "automap", "depth", "labels")}
    options |= {"screen_resolution": resolution, "screen_format": screen_format, "doom_config_path": os.devnull}
    with ExitStack() as cleanup, ExitStack() as launch:
        env: Any = cleanup.enter_context(gym.make(env_id, disable_env_checker=True, **options).unwrapped)

        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])  # inherited
        launch.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        # The game writes to its working directory. Other threads must use absolute paths until `launch` closes.
        working_directory = launch.enter_context(TemporaryDirectory())
        launch.enter_context(chdir(working_directory))
        previous_children = set(psutil.Process().children())
        env.reset(seed=0)  # starts the process
        (game,) = (child for child in set(psutil.Process().children()) - previous_children if child.name() == "vizdoom")

        # If this process is killed, the watchdog reads EOF, kills the game and deletes its shared memory.
        command = ["sh", "-c", 'read done || { kill -9 "$0"; rm -f /dev/shm/ViZDoom*"$1"; }', str(game.pid)]
        command.append(dict(pairwise(game.cmdline()))["+viz_instance_id"])
        watchdog = Popen(command, stdin=PIPE, stderr=DEVNULL, start_new_session=True)
        cleanup.callback(watchdog.communicate, b"\n")
        launch.close()
        yield env


@contextmanager
def start_envs(agent: Agent) -> Iterator[list[DoomEnv]]:
    with ExitStack() as stack:
        envs = []
        for seed in agent.rng.integers(2**31, size=agent.args.num_envs).tolist():
            game = stack.enter_context(start_game_process(agent.args.env_id))
            envs.append(DoomEnv(game, seed))
        yield envs


@cache
def check_scenario(env_id: str) -> int:
    """Raise unless the scenario starts and has discrete actions. Return their number."""
    if os.name != "posix":
        raise RunError("this script requires Linux or macOS; on Windows, use WSL")
    with add_error_context("this script requires the `vizdoom` extra"):
        import_module("vizdoom.gymnasium_wrapper")

    sys.path.append(os.getcwd())  # for the module in an id such as my_envs:Mine-v0
    module, _, name = env_id.rpartition(":")
    with add_error_context(f"--env-id {env_id!r}"):
        import_module(module or "vizdoom")
        if "vizdoom" not in str(gym.spec(name).entry_point):
            raise ValueError("expected a ViZDoom scenario, such as VizdoomBasic-v1")
        with start_game_process(env_id) as env:
            if not isinstance(env.action_space, gym.spaces.Discrete):
                raise ValueError(f"action_space must be Discrete, got {env.action_space}")
            return int(env.action_space.n)


# ---- Evaluation
class EvalStep(NamedTuple):
    predicted_value: float
    reward: float
    terminated: bool


def get_eval_frequency(args: Args) -> int:
    return max(args.total_timesteps // 5, 1000) if args.eval_frequency is None else args.eval_frequency


def make_eval_policy(agent: Agent, rng: Generator) -> Callable:
    """Return a function from an observation to a list of (action, max Q). It uses a copy of the network."""
    network = copy.deepcopy(agent.q_network).eval()
    sample_actions = partial(sample_epsilon_greedy, epsilon=agent.args.eval_epsilon, rng=rng)
    return lambda obs: predict_action_sequences(agent, network, obs[None], sample_actions)[0]


def run_episode(args: Args, policy: Callable, env: DoomEnv) -> Iterator[tuple[EvalStep, bool]]:
    """Yield each step, and whether the policy made a new decision for it."""
    sequence: list[tuple[int, float]] = []
    while not env.done and len(env.actions) < args.eval_max_steps:
        is_decision = not sequence
        if is_decision:
            sequence = policy(env.obs)
        action, value = sequence.pop(0)
        env.step(action)
        yield EvalStep(value, env.reward * args.reward_scale, env.terminated), is_decision


def evaluate_policy(agent: Agent, run: Run) -> None:
    """Run a fixed number of complete episodes in one env, so that the mean is not biased toward short episodes."""
    args = agent.args
    returns = []
    episodes: list[list[EvalStep]] = []
    decision_count = 0
    with fork_rng(args.seed) as rng, start_game_process(args.env_id) as game:
        policy = make_eval_policy(agent, rng)
        env = DoomEnv(game, 0)
        max_steps = min(env.max_tics / TICS_PER_STEP, args.eval_max_steps)
        episode_count = args.eval_episodes or int(np.clip(args.total_timesteps / (5 * max_steps), 1, 100))
        if agent.step < args.total_timesteps and not args.eval_only:
            episode_count = math.ceil(episode_count / 10)

        for seed in rng.integers(2**31, size=episode_count).tolist():
            run.thread_limiter.update()
            env.reset(seed)
            episodes.append([])
            for step, is_decision in run_episode(args, policy, env):
                episodes[-1].append(step)
                decision_count += is_decision
                if run.stop_signals:
                    return
            returns.append(env.total_reward)

    report = summarize_episodes(agent, returns, episodes, max_steps)
    report["mean_steps"] = fmean(map(len, episodes))
    report["mean_decisions"] = decision_count / episode_count
    report["protocol"] = {"env_id": args.env_id, "epsilon": args.eval_epsilon, "max_steps": args.eval_max_steps}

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
    with (
        add_error_context("the evaluation is saved, but recording the video failed"),
        fork_rng(args.seed) as rng,
        start_game_process(args.env_id) as game,
        import_module("imageio.v2").get_writer(path, fps=35, macro_block_size=2) as writer,
    ):
        env = DoomEnv(game, int(rng.integers(2**31)))
        list(run_episode(args, make_eval_policy(agent, rng), env))
        for frame in render_frames(args, env.seed, env.actions):
            writer.append_data(frame)
    path.replace(path.with_name("video.mp4"))


def render_frames(args: Args, seed: int, actions: list[int]) -> Iterator[np.ndarray]:
    """Replay an episode in color, with a frame for every tic."""
    with start_game_process(args.env_id, "RES_320X240", "RGB24") as env:
        observation, _ = env.reset(seed=seed)
        for action in np.repeat(actions, TICS_PER_STEP):
            yield observation["screen"]
            observation, _, terminated, _, _ = env.step(action)
            if terminated:
                return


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
    """Sequences of n steps, pinned for a GPU. PyTorch reuses a pinned block only after its upload has finished."""
    on_gpu = device.type == "cuda"
    empty = partial(torch.empty, batch_size, pin_memory=on_gpu)
    stacks = partial(empty, replay.stack, *replay.frame_shape, dtype=torch.uint8, memory_format=torch.channels_last)
    steps = partial(empty, replay.n_step)
    batch = Batch(stacks(), stacks(), steps(dtype=torch.int64), steps(), steps(), steps(), empty(dtype=torch.int64))
    arrays = Batch(*(tensor.numpy() for tensor in batch))
    replay.sample(batch_size, out=arrays, sequences=True, num_threads=min(THREAD_COUNT, 4) if on_gpu else 1, **options)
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
PROTOCOL_ARGS = "eval_episodes", "eval_epsilon", "eval_max_steps"  # evaluations are comparable if these are equal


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
    """Reject invalid arguments before any work starts."""
    if args.eval_only and not args.load_model:
        raise RunError("--eval-only requires --load-model")
    if args.track:
        with add_error_context("--track requires the `track` extra"):
            metadata.version("wandb")
    if args.capture_video:
        with add_error_context("--capture-video requires the `video` extra"):
            metadata.version("imageio-ffmpeg")
    check_scenario(args.env_id)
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
            with start_envs(agent) as envs:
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
