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
import math
import os
import random
import signal
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from importlib import import_module
from importlib.metadata import distributions, version
from itertools import pairwise
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryDirectory
from typing import Annotated, Any, ClassVar, Literal

import gymnasium as gym
import joblib
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.utils._pytree import tree_all, tree_map
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from dqn_replay import Batch, ReplayBuffer

UnitInterval = Annotated[float, Field(ge=0, le=1)]
THREAD_COUNT = min(torch.get_num_threads(), joblib.cpu_count())  # honors OMP_NUM_THREADS, affinity and CPU quotas
LEGACY_ARGS: dict[str, Any] = {}  # the values in stored runs that predate these arguments


@dataclass(config=ConfigDict(allow_inf_nan=False, extra="forbid"))
class Hyperparameters:  # a resumed run must keep all of these
    exp_name: Annotated[str, Field(pattern=r"^[^/\\]+$")] = Path(__file__).stem  # part of the run directory's name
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
    batch_size: PositiveInt = 32  # transitions per gradient step
    gamma: UnitInterval = 0.99  # discount factor
    n_step: PositiveInt = 5  # maximum length of an action sequence, and of the n-step return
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


@dataclass
class Args(Hyperparameters):
    total_timesteps: Annotated[int, Field(ge=1, le=2**62)] = 30_000  # training steps; increase it to extend a run
    run_dir: str | None = None  # directory to write to or resume from; None: a new one in runs/
    log_frequency: PositiveInt = 100  # steps between logged losses
    checkpoint_frequency: PositiveInt = 50_000  # steps between checkpoints
    eval_frequency: NonNegativeInt | None = None  # steps between evaluations; None: a fifth of the run; 0: final only
    eval_episodes: Annotated[int, Field(ge=1, le=65535)] | None = None  # a tenth if periodic; None: by run length
    eval_epsilon: UnitInterval = 0.0  # epsilon during evaluation
    eval_max_steps: PositiveInt = 27_000  # truncation limit of evaluation episodes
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
class Sequential(nn.Sequential):
    """Five 3x3 convolutions and a dense layer, to 512 features."""

    def __init__(self) -> None:
        super().__init__()
        for (inputs, outputs), stride in zip(pairwise([4, 16, 32, 64, 128, 256]), [2, 2, 2, 1, 1], strict=True):
            self.extend([nn.Conv2d(inputs, outputs, 3, stride), nn.ReLU(inplace=True)])
        self.extend([nn.Flatten(), WideLinear(2560, 512), nn.ReLU(inplace=True)])
        for weight in (parameter for parameter in self.parameters() if parameter.ndim > 1):
            nn.init.kaiming_normal_(weight)  # the signal vanishes with PyTorch's smaller default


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

    def decode_step(self, code: Tensor, actions: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple]:
        """Return the values (B, actions) after `actions` (B,), and the LSTM's (output, cell), which starts as ()."""
        gates = code + self.action_gates(self.embedding(actions)) + (self.memory_gates(state[0]) if state else 0)
        input_gate, forget_gate, candidate, output_gate = gates.float().chunk(4, 1)
        cell = input_gate.sigmoid() * candidate.tanh() + (forget_gate.sigmoid() * state[1] if state else 0)
        output = output_gate.sigmoid() * cell.tanh()
        with torch.autocast(code.device.type, enabled=False):
            value, advantages = self.value(output), self.actions(output)
        return value + advantages - advantages.mean(1, keepdim=True), (output, cell)

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Return the values (B, L + 1, actions) before the first of `actions` (B, L) and after each of them."""
        with torch.autocast(obs.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            code, state, outputs = self.encode(obs, self.dtype), tuple[Tensor, ...](), []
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
    loss = (batch.weights * loss_function(q_values, td_target, reduction="none")).sum() / mask.sum().clamp(min=1)
    return loss, q_values[:, 0].detach(), ((td_target - q_values.detach()).abs() * mask).sum(1) / mask.sum(1)


def run_training_loop(agent: Agent, run: Run, replay: ReplayBuffer, stack: ExitStack) -> None:
    args = agent.args
    eval_frequency = max(args.total_timesteps // 5, 1000) if args.eval_frequency is None else args.eval_frequency
    stack.callback(run.write_scalars)
    seeds = agent.rng.integers(2**31, size=args.num_envs).tolist()
    envs = [DoomEnv(stack.enter_context(start_game_process(args.env_id)), seed) for seed in seeds]
    add_to_replay(replay, envs, args.reward_scale)
    while agent.step < args.total_timesteps and not run.stop_signals:
        get_actions = agent.select_actions_async(envs)  # a GPU runs the updates below while the envs step
        for _ in range(min(args.num_envs, args.total_timesteps - agent.step)):
            agent.step += 1
            if agent.step > args.learning_starts:
                if agent.step % args.train_frequency == 0 and len(replay):
                    for _ in range(args.gradient_steps):
                        agent.update_network(replay)
                if agent.step % args.target_network_frequency == 0:
                    agent.update_target_network()
                if eval_frequency and agent.step % eval_frequency == 0 and agent.step < args.total_timesteps:
                    evaluate_policy(agent, run)
            if agent.step % args.log_frequency == 0:
                epsilon = agent.get_epsilon() if args.exploration == "egreedy" else 0.0
                run.log_metrics({"charts/epsilon": epsilon, "charts/beta": agent.get_beta(), **agent.metrics}, replay)
        for env, action in zip(envs, get_actions().tolist(), strict=True):
            if env.done:
                env.reset(int(agent.rng.integers(2**31)))
            else:
                env.step(action)
        add_to_replay(replay, envs, args.reward_scale)
        run.write_scalars(delay_steps=args.num_envs)
        run.update_thread_count()
        agent.update_priorities(replay, delay_steps=args.num_envs if agent.device.type == "cuda" else 0)
        run.end_iteration(replay, [(env.total_reward, len(env.actions)) for env in envs if env.done])
    agent.update_priorities(replay)


class Agent:
    # A checkpoint holds every attribute that is not named here.
    transient = ("args", "device", "dtype", "metrics", "pending_errors", "sequences", "training_graph")

    def __init__(self, args: Args) -> None:
        seed_everything(args.seed)
        self.args = args
        self.rng = np.random.default_rng(args.seed)
        self.step = 0
        self.schedule_steps = args.total_timesteps  # extending a run does not stretch its schedules
        self.usual_minimum = 0.0  # moving average of the lowest Q-value, for the shifted multinomial
        self.metrics: dict[str, Tensor] = {}  # of the last gradient step, on the device
        self.pending_errors: list[tuple[int, np.ndarray, Callable]] = []  # (step, ids, get_priorities)
        self.sequences: dict[DoomEnv, list[tuple[int, float]]] = {}  # the rest of each env's action sequence
        self.device, self.dtype = configure_device(args)
        self.num_actions = check_scenario(args.env_id)
        self.q_network = QNetwork(args, self.num_actions, self.dtype)
        self.q_network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.target_network = self.make_target_network()
        options: Any = {"eps": args.adam_eps, "fused": True, "capturable": self.device.type == "cuda"}
        self.optimizer = torch.optim.Adam(self.q_network.parameters(), args.learning_rate, **options)
        self.capture_graphs()

    def make_target_network(self) -> QNetwork:
        network = copy.deepcopy(self.q_network).requires_grad_(False).eval()
        dtype = self.dtype if self.args.tau == 1 else torch.float32  # saves a cast per pass; soft updates need float32
        nn.ModuleList(layer for layer in network.modules() if isinstance(layer, WideLinear)).to(dtype)
        return network

    def capture_graphs(self) -> None:
        """Call this again after replacing a network or the optimizer."""
        self.training_graph = CudaGraph(self.train_on_batch, self.device, self.args.compile)

    def get_learning_rate(self, step: int) -> float:
        return self.args.learning_rate

    def get_epsilon(self) -> float:
        decay_steps = self.args.exploration_fraction * self.schedule_steps
        return float(np.interp(self.step, [0, decay_steps], [self.args.start_e, self.args.end_e]))

    def get_beta(self) -> float:
        initial = self.args.prioritized_replay_beta
        return min(initial + (1 - initial) / self.schedule_steps * self.step, 1.0)

    @torch.no_grad()
    def predict_action_sequences(self, obs: np.ndarray, sample_actions: Callable) -> list[list[tuple[int, float]]]:
        """Return (action, max Q) pairs for each observation. A sequence ends before a position where max Q falls."""
        code, state = self.q_network.encode(torch.from_numpy(obs).to(self.device)), tuple[Tensor, ...]()
        sequences: list[list[tuple[int, float]]] = [[] for _ in obs]
        active_rows, max_q = np.arange(len(obs)), np.full(len(obs), -np.inf)
        actions = np.full(len(obs), self.q_network.start_token)
        for _ in range(self.args.n_step):
            output, state = self.q_network.decode_step(code, torch.tensor(actions, device=self.device), state)
            q_values = output.cpu().numpy()
            active_rows, max_q = active_rows[~(q_values.max(1) < max_q)[active_rows]], q_values.max(1)
            if not len(active_rows):
                break
            actions[active_rows] = sample_actions(q_values[active_rows])
            for row in active_rows:
                sequences[row].append((int(actions[row]), float(max_q[row])))
        return sequences

    def select_actions_async(self, envs: list[DoomEnv]) -> Callable[[], np.ndarray]:
        """Each position needs the host's previous action, so this finishes before the next updates are queued."""
        if self.step < self.args.learning_starts and not self.args.load_model:
            return partial(self.rng.integers, self.num_actions, size=len(envs))
        if idle_envs := [env for env in envs if not (env.done or (env.actions and self.sequences.get(env)))]:
            sample_actions = partial(sample_exploration_actions, self, epsilon=self.get_epsilon())
            sequences = self.predict_action_sequences(np.array([env.obs for env in idle_envs]), sample_actions)
            self.sequences.update(zip(idle_envs, sequences, strict=True))
        return partial(np.array, [0 if env.done else self.sequences[env].pop(0)[0] for env in envs])

    def select_eval_actions(self, obs: np.ndarray, rng: np.random.Generator) -> list[tuple[int, float]]:
        sample_actions = partial(sample_epsilon_greedy, epsilon=self.args.eval_epsilon, rng=rng)
        return self.predict_action_sequences(obs[None], sample_actions)[0]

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


def sample_exploration_actions(agent: Agent, q_values: np.ndarray, epsilon: float) -> np.ndarray:
    """Sample an action for each row of `q_values` with the --exploration policy."""
    if agent.args.exploration == "egreedy":
        return sample_epsilon_greedy(q_values, epsilon, agent.rng)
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


def make_replay_buffer(args: Args) -> ReplayBuffer:
    options: Any = {"num_envs": args.num_envs, "n_step": args.n_step, "gamma": args.gamma, "seed": args.seed}
    options["alpha"] = args.prioritized_replay_alpha if args.prioritized_replay else 0
    return ReplayBuffer(args.buffer_size, args.obs_shape[1:], stack=args.obs_shape[0], **options)


def add_to_replay(replay: ReplayBuffer, envs: list[DoomEnv], reward_scale: float) -> None:
    rows = [(env.obs[-1], env.action, env.reward * reward_scale, env.terminated, not env.actions) for env in envs]
    replay.add(*zip(*rows, strict=True))


# ---- Environments
TICS_PER_STEP = 4  # Doom runs at 35 tics per second


class DoomEnv:
    """An episode in progress. It applies the time limit itself, because ViZDoom's has no frame to bootstrap from."""

    def __init__(self, env: Any, seed: int) -> None:
        self.env, self.max_tics = env, env.game.get_episode_timeout() or math.inf
        env.game.set_episode_timeout(0)
        self.reset(seed)

    def reset(self, seed: int) -> None:
        self.seed = seed
        self.actions: list[int] = []
        self.action, self.reward, self.total_reward = 0, 0.0, 0.0
        self.terminated = self.done = False
        self.obs = np.zeros((4, 60, 80), np.uint8)
        self.observe(self.env.reset(seed=seed)[0])

    def step(self, action: int) -> None:
        tics_left = self.max_tics - TICS_PER_STEP * len(self.actions)
        self.env.frame_skip = min(TICS_PER_STEP, tics_left)
        observation, self.reward, self.terminated, _, _ = self.env.step(action)
        self.total_reward += self.reward
        self.action, self.done = action, self.terminated or tics_left <= TICS_PER_STEP
        self.actions.append(action)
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
        launch.enter_context(chdir(launch.enter_context(TemporaryDirectory())))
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


@cache
def check_scenario(env_id: str) -> int:
    """Exit unless the scenario starts and has discrete actions. Return their number."""
    if os.name != "posix":
        sys.exit("error: this script requires Linux or macOS; on Windows, use WSL")
    with exit_on_error("the `vizdoom` extra is required"):
        import_module("vizdoom.gymnasium_wrapper")
    sys.path += {os.getcwd()} - set(sys.path)  # for the module in an id such as my_envs:Mine-v0
    module, _, name = env_id.rpartition(":")
    with exit_on_error(f"--env-id {env_id!r}"):
        import_module(module or "vizdoom")
        if "vizdoom" not in str(gym.spec(name).entry_point):
            raise ValueError("expected a ViZDoom scenario, such as VizdoomBasic-v1")
        with start_game_process(env_id) as env:
            if not isinstance(env.action_space, gym.spaces.Discrete):
                raise ValueError(f"action_space must be Discrete, got {env.action_space}")
            return int(env.action_space.n)


# ---- Evaluation
def evaluate_policy(agent: Agent, run: Run, capture_video: bool = False) -> None:
    """Run a fixed number of complete episodes in one env, so that the mean is not biased toward short episodes."""
    args = agent.args
    is_final = args.eval_only or agent.step >= args.total_timesteps
    run.eval_envs = run.eval_envs or [DoomEnv(run.enter_context(start_game_process(args.env_id)), 0)]
    env = run.eval_envs[0]
    max_steps = min(env.max_tics / TICS_PER_STEP, args.eval_max_steps)
    episode_count = args.eval_episodes or int(np.clip(args.total_timesteps / (5 * max_steps), 1, 100))
    returns, decision_count = [], 0
    with run.evaluation_mode() as rng:
        seeds = rng.integers(2**31, size=episode_count if is_final else math.ceil(episode_count / 10)).tolist()
        trajectories: list[list[tuple]] = [[] for _ in seeds]  # (max Q, reward, terminated, action) per step
        for seed, trajectory in zip(seeds, trajectories, strict=True):
            run.update_thread_count()
            env.reset(seed)
            sequence: list[tuple[int, float]] = []
            while not env.done and len(trajectory) < args.eval_max_steps:
                if run.stop_signals:
                    return
                decision_count += not sequence
                (action, value), *sequence = sequence or agent.select_eval_actions(env.obs, rng)
                env.step(action)
                trajectory.append((value, env.reward * args.reward_scale, env.terminated, action))
            returns.append(env.total_reward)
    values = {"mean_steps": sum(map(len, trajectories)) / len(seeds), "mean_decisions": decision_count / len(seeds)}
    values |= compute_mean_values(trajectories, args.gamma, max_steps)
    run.save_evaluation(returns, trajectories, values, {"epsilon": args.eval_epsilon, "max_steps": args.eval_max_steps})
    run.write_scalars()
    if capture_video:
        run.save_video(render_frames(args, seeds[0], [action for *_, action in trajectories[0]]), fps=35)


def render_frames(args: Args, seed: int, actions: list[int]) -> Iterator[np.ndarray]:
    """Replay an episode in color, with a frame for every tic."""
    with start_game_process(args.env_id, "RES_320X240", "RGB24") as env:
        observation, _ = env.reset(seed=seed)
        for action in np.repeat(actions, TICS_PER_STEP):
            yield observation["screen"]
            observation, _, terminated, _, _ = env.step(action)
            if terminated:
                return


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


class WideLinear(nn.Linear):
    """A large hidden nn.Linear. For float32 CPU batches it runs as a 1x1 convolution, which has faster kernels."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype != torch.float32 or x.dim() != 2 or len(x) < 8 or self.weight.numel() < 2**20:
            return super().forward(x)
        image = self.weight[None, None].permute(0, 3, 1, 2)  # (1, inputs, 1, outputs), a channels-last view
        y = F.conv2d(image, x[:, :, None, None], dilation=2)[0, :, 0]  # dilation=1 selects a slow single-thread kernel
        return y.contiguous() + self.bias.to(y.dtype)


def sample_batch(replay: ReplayBuffer, batch_size: int, device: torch.device, **options: Any) -> Batch[Tensor]:
    """Sample sequences, pinned for a GPU. PyTorch reuses a pinned block only after its upload has finished."""
    empty = partial(torch.empty, batch_size, pin_memory=device.type == "cuda")
    stacks = partial(empty, replay.stack, *replay.frame_shape, dtype=torch.uint8, memory_format=torch.channels_last)
    steps = partial(empty, replay.n_step)
    batch = Batch(stacks(), stacks(), steps(dtype=torch.int64), steps(), steps(), steps(), empty(dtype=torch.int64))
    replay.sample(batch_size, out=Batch(*(tensor.numpy() for tensor in batch)), sequences=True, **options)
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
    """Reject invalid arguments before any work starts."""
    if args.eval_only and not args.load_model:
        sys.exit("error: --eval-only requires --load-model")
    for package, extra in [("wandb", "track")] * args.track + [("imageio-ffmpeg", "video")] * args.capture_video:
        with exit_on_error(f"the `{extra}` extra is required"):
            version(package)
    byte_count = args.batch_size * (500_000 + 20_000 * args.n_step)  # peak of a gradient step
    if byte_count > psutil.virtual_memory().total:
        sys.exit(f"error: --batch-size and --n-step need {byte_count // 10**9:,} GB, more than the total memory")
    check_scenario(args.env_id)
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
