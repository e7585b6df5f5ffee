"""Double DQN on vector observations (van Hasselt, Guez and Silver, 2016; arXiv 1509.06461).

The Atari script's algorithm on one gymnasium env and a small MLP. --no-double gives plain DQN.
A bounded one-dimensional action is discretized into --action-bins values. Counts and frequencies are in env steps.

    python cartpole_ddqn.py
"""

import copy
import io
import json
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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, fields, replace
from functools import cache
from importlib import import_module, metadata
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple
from zlib import crc32

import gymnasium as gym
import numpy as np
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
VALIDATION = ConfigDict(allow_inf_nan=False, extra="forbid", validate_assignment=True)
UnitInterval = Annotated[float, Field(ge=0, le=1)]
LayerWidth = Annotated[int, Field(ge=1, le=16384)]


@dataclass(config=VALIDATION)
class Hyperparameters:  # a resumed run must keep all of these
    exp_name: Annotated[str, Field(pattern=r"^[^/\\]+$")] = SCRIPT.stem  # part of the run directory's name
    env_id: str = "CartPole-v1"  # any gymnasium env; its observations are flattened to a vector
    seed: NonNegativeInt = 1  # seeds the weights, the env, exploration and the replay buffer
    double: bool = True  # the online network selects the target's action; otherwise this is plain DQN
    action_bins: Annotated[int, Field(ge=2, le=65535)] = 11  # evenly spaced values of a continuous action
    reward_scale: PositiveFloat = 1.0  # multiplies the training rewards, not the reported returns
    hidden_sizes: tuple[LayerWidth, ...] = (64, 64)  # widths of the ReLU layers
    buffer_size: PositiveInt = 100_000  # replay buffer capacity, in steps
    learning_starts: NonNegativeInt = 1000  # steps before the first update; random unless --load-model
    train_frequency: PositiveInt = 2  # steps between updates
    gradient_steps: PositiveInt = 1  # gradient steps per update
    batch_size: Annotated[int, Field(ge=1, le=16384)] = 128  # transitions per gradient step
    gamma: UnitInterval = 0.99  # discount factor
    n_step: PositiveInt = 5  # length of the n-step return
    target_network_frequency: PositiveInt = 100  # steps between target network updates
    target_per_episode: bool = False  # update the target network after each episode instead
    tau: Annotated[UnitInterval, Field(gt=0)] = 1.0  # Polyak averaging coefficient; 1 is a hard update
    start_e: UnitInterval = 1.0  # initial epsilon
    end_e: UnitInterval = 0.3  # final epsilon
    exploration_fraction: NonNegativeFloat = 0.2  # fraction of total_timesteps over which epsilon decays
    loss: Literal["mse", "huber"] = "mse"  # loss function on the TD error
    learning_rate: PositiveFloat = 2e-3  # Adam's initial learning rate
    end_lr_fraction: UnitInterval = 0.02  # final learning rate, as a fraction of the initial one
    adam_eps: PositiveFloat = 1e-8  # added to Adam's denominator
    max_grad_norm: NonNegativeFloat = 0.0  # gradient clipping threshold; 0 disables clipping
    load_model: str | None = None  # path of the initial weights
    eval_only: bool = False  # evaluate --load-model without training


@dataclass(config=VALIDATION)
class Args(Hyperparameters):
    total_timesteps: Annotated[int, Field(ge=1, le=2**62)] = 50_000  # training steps; increase it to extend a run
    run_dir: str | None = None  # directory to write to or resume from; None: a new one in runs/
    log_frequency: PositiveInt = 100  # steps between logged losses
    checkpoint_frequency: PositiveInt = 20_000  # steps between checkpoints
    eval_frequency: NonNegativeInt = 10_000  # steps between evaluations of a tenth of the episodes; 0: final only
    eval_episodes: Annotated[int, Field(ge=1, le=65535)] | None = None  # None: total_timesteps / 500, from 1 to 100
    eval_epsilon: UnitInterval = 0.0  # epsilon during evaluation
    eval_max_steps: PositiveInt = 27_000  # truncation limit of evaluation episodes
    capture_video: bool = False  # record an episode of the final policy to video.mp4
    save_model: bool = False  # also save model.pt under CleanRL's name, {exp_name}.cleanrl_model
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # W&B project
    wandb_entity: str | None = None  # W&B entity
    cuda: bool = False  # use a CUDA GPU if available; a network this small is faster on a CPU


# ---- Algorithm
class QNetwork(nn.Module):
    """Observations (B, obs_size) to action values (B, actions)."""

    def __init__(self, args: Args, obs_size: int, num_actions: int) -> None:
        super().__init__()
        sizes = [obs_size, *args.hidden_sizes]
        self.network = nn.Sequential()
        for inputs, outputs in pairwise(sizes):
            self.network.extend([nn.Linear(inputs, outputs), nn.ReLU(inplace=True)])
        self.network.append(nn.Linear(sizes[-1], num_actions))

    def forward(self, obs: Tensor) -> Tensor:
        return self.network(obs)


def compute_td_loss(agent: Agent, batch: Batch[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the loss and the Q-values of the sampled actions."""
    obs = batch.obs[:, 0]  # (B, obs_size): the replay buffer stacks one frame
    next_obs = batch.next_obs[:, 0]
    with torch.no_grad():
        next_q = agent.target_network(next_obs)  # (B, actions)
        selector_q = agent.q_network(next_obs) if agent.args.double else next_q
        next_values = next_q.gather(1, selector_q.argmax(1, keepdim=True)).squeeze(1)  # (B,)
        td_target = batch.returns + batch.discounts * next_values  # (B,); discounts is gamma^n, or 0 if terminal
    q_values = agent.q_network(obs).gather(1, batch.actions[:, None]).squeeze(1)  # (B,)
    loss_function = F.huber_loss if agent.args.loss == "huber" else F.mse_loss
    return loss_function(q_values, td_target), q_values.detach()


def run_training_loop(agent: Agent, env: gym.Env, replay: ReplayBuffer, run: Run) -> None:
    args = agent.args
    episode = restore_episode(env, agent.record, agent.episode_checksum) if agent.record else None

    while agent.step < args.total_timesteps and not run.stop_signals:
        # Start an episode
        if episode is None or episode.done:
            with rewind_on_error(agent):
                episode = Episode(env, [int(agent.rng.integers(2**31))])
            replay.add(episode.obs[None], actions=[0], rewards=[0.0], terminated=[False], first=[True])
            agent.record_episode(episode)

        # Act
        with rewind_on_error(agent):
            action = agent.select_action(episode.obs)
            reward, terminated = episode.step(action)
        replay.add(episode.obs[None], [action], [reward * args.reward_scale], [terminated], first=[False])
        agent.record_episode(episode)
        agent.step += 1

        # Learn
        if agent.step > args.learning_starts:
            if agent.step % args.train_frequency == 0 and len(replay) > 0:
                agent.decay_learning_rates()
                for _ in range(args.gradient_steps):
                    agent.update_network(replay)
            is_target_due = episode.done if args.target_per_episode else agent.is_due(args.target_network_frequency)
            if is_target_due:
                agent.update_target_network()

        # Log, evaluate and save
        run.logger.log_episodes(agent.step, [(episode.total_reward, episode.length)] if episode.done else [])
        if agent.is_due(args.log_frequency):
            run.logger.log_training(agent, replay, {"charts/epsilon": agent.get_epsilon()})
        if agent.step < args.total_timesteps:
            if agent.is_due(args.eval_frequency):
                evaluate_policy(agent, run)
            if agent.is_due(args.checkpoint_frequency):
                run.directory.save_checkpoint(agent, replay)


class Agent:
    # A checkpoint holds every attribute that is not named here.
    transient = ("args", "device", "dtype", "metrics")

    def __init__(self, args: Args) -> None:
        seed_everything(args.seed)
        self.args = args
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.dtype = torch.float32
        self.rng = default_rng(args.seed)
        self.step = 0
        self.schedule_steps = args.total_timesteps  # extending a run does not stretch its schedules
        self.metrics: dict[str, Tensor] = {}  # of the last gradient step, on the device
        self.record: list[int] = []  # the history of the episode in progress
        self.episode_checksum = 0
        self.lr_fraction = 1.0  # the decay that the learning rates already include
        with make_env(args) as env:
            obs_size = gym.spaces.flatdim(env.observation_space)
            self.num_actions = int(env.action_space.n)

        self.q_network = QNetwork(args, obs_size, self.num_actions).to(self.device)
        self.target_network = copy.deepcopy(self.q_network).requires_grad_(False).eval()
        self.optimizer = torch.optim.Adam(
            self.q_network.parameters(), args.learning_rate, eps=args.adam_eps, fused=True
        )

    def is_due(self, frequency: int) -> bool:
        """Whether the step is a multiple of `frequency`. 0 means never."""
        return frequency > 0 and self.step % frequency == 0

    def get_epsilon(self) -> float:
        decay_steps = self.args.exploration_fraction * self.schedule_steps
        return float(np.interp(self.step, [0, decay_steps], [self.args.start_e, self.args.end_e]))

    def select_action(self, obs: np.ndarray) -> int:
        is_warm_up = self.step < self.args.learning_starts and not self.args.load_model
        if is_warm_up or self.rng.random() < self.get_epsilon():
            return int(self.rng.integers(self.num_actions))
        return int(compute_q_values(self.q_network, obs, self.device).argmax())

    def record_episode(self, episode: Episode) -> None:
        self.record = episode.history
        self.episode_checksum = episode.checksum

    def decay_learning_rates(self) -> None:
        """This multiplies each group's rate, so it combines with other schedules."""
        fraction = float(np.interp(self.step, [0, self.schedule_steps], [1, self.args.end_lr_fraction]))
        for group in self.optimizer.param_groups:
            group["lr"] *= fraction / self.lr_fraction
        self.lr_fraction = fraction

    def update_network(self, replay: ReplayBuffer) -> None:
        arrays = replay.sample(self.args.batch_size)
        batch = Batch(*(torch.from_numpy(array).to(self.device) for array in arrays))

        self.optimizer.zero_grad()
        loss, q_values = compute_td_loss(self, batch)
        loss.backward()
        metrics = {"losses/td_loss": loss.detach(), "losses/q_values": q_values.mean()}
        if self.args.max_grad_norm:
            metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(self.q_network.parameters(), self.args.max_grad_norm)
        self.optimizer.step()
        self.metrics = metrics

    def update_target_network(self) -> None:
        online_state = self.q_network.state_dict()  # parameters and buffers
        for name, target in self.target_network.state_dict().items():
            if self.args.tau < 1 and target.is_floating_point():
                target.lerp_(online_state[name], self.args.tau)
            else:
                target.copy_(online_state[name])


@torch.no_grad()
def compute_q_values(network: QNetwork, obs: np.ndarray, device: torch.device) -> np.ndarray:
    return network(torch.from_numpy(obs[None]).to(device)).cpu().numpy()[0]


def make_replay_buffer(args: Args) -> ReplayBuffer:
    shape = [gym.spaces.flatdim(inspect_env(args.env_id).observation_space)]
    return ReplayBuffer(args.buffer_size, shape, "float32", n_step=args.n_step, gamma=args.gamma, seed=args.seed)


# ---- Environments
class Episode:
    """An episode in progress. `history` is its seed and actions; `checksum` covers its observations and rewards."""

    def __init__(self, env: gym.Env, history: list[int]) -> None:
        self.env = env
        self.history = history[:1]
        self.length = 0
        self.total_reward = 0.0
        self.done = False
        self.obs, _ = env.reset(seed=history[0])
        self.checksum = crc32(self.obs)

        for action in history[1:]:
            if not self.done:
                self.step(action)

    def step(self, action: int) -> tuple[float, bool]:
        self.obs, reward, terminated, truncated, _ = self.env.step(action)
        self.history.append(action)
        self.length += 1
        self.total_reward += float(reward)
        self.done = terminated or truncated
        self.checksum = crc32(self.obs.tobytes() + f"{reward}{self.done}".encode(), self.checksum)
        return float(reward), bool(terminated)


def restore_episode(env: gym.Env, history: list[int], checksum: int) -> Episode | None:
    """Replay `history`. Return None if the episode differs, as it does when the env ignores its seed."""
    checksum = checksum or Episode(env, history).checksum  # older checkpoints have none, so compare two replays
    episode = Episode(env, history)
    return episode if episode.checksum == checksum else None


@contextmanager
def rewind_on_error(agent: Agent) -> Iterator[None]:
    """If the env raises, undo the agent's part of the step, so that a resumed run takes the same step again."""
    attributes = vars(agent).copy()
    rng_state = agent.rng.bit_generator.state
    try:
        yield
    except BaseException:
        vars(agent).update(attributes)
        agent.rng.bit_generator.state = rng_state
        raise


@cache
def inspect_env(env_id: str) -> Any:
    """Return a closed env, for its spec and spaces."""
    sys.path.append(os.getcwd())  # for the module in an id such as my_envs:Mine-v0
    if env_id not in gym.registry:  # a package such as MinAtar registers its ids through an entry point
        for entry_point in metadata.entry_points(group="gymnasium.envs", name=env_id.split("/")[0]):
            entry_point.load()()
    with gym.make(env_id, disable_env_checker=True) as env:
        return env


def make_env(args: Args, **options: Any) -> Any:
    """Flatten the observations to float32 vectors, and number the actions from 0."""
    space = inspect_env(args.env_id).observation_space
    actions = inspect_env(args.env_id).action_space
    if not space.is_np_flattenable:
        raise ValueError(f"observation_space must have a fixed size, got {space}")
    if isinstance(actions, Discrete):
        choices = list(range(actions.start, actions.start + actions.n))
    elif isinstance(actions, Box) and actions.shape == (1,) and actions.is_bounded():
        choices = list(np.linspace(actions.low, actions.high, args.action_bins, dtype=actions.dtype))
    else:
        raise ValueError(f"action_space must be Discrete or a bounded Box of shape (1,), got {actions}")

    env = gym.make(args.env_id, disable_env_checker=True, **options)
    env = wrappers.TransformAction(env, lambda index: choices[index], Discrete(len(choices)))
    if not (isinstance(space, Box) and len(space.shape) == 1):
        env = wrappers.FlattenObservation(env)
    return wrappers.TransformObservation(env, lambda obs: np.array(obs, np.float32), env.observation_space)


def validate_env(args: Args) -> None:
    options: Any = {"render_mode": "rgb_array"} if args.capture_video else {}
    with make_env(args, **options) as env:
        env.reset(seed=0)
        if args.capture_video and np.ndim(env.render()) != 3:
            raise ValueError("--capture-video requires render_mode='rgb_array'")


# ---- Evaluation
class EvalStep(NamedTuple):
    predicted_value: float
    reward: float
    terminated: bool


def run_episode(agent: Agent, network: QNetwork, episode: Episode, rng: Generator) -> Iterator[EvalStep]:
    args = agent.args
    while not episode.done and episode.length < args.eval_max_steps:
        q_values = compute_q_values(network, episode.obs, agent.device)
        action = rng.integers(agent.num_actions) if rng.random() < args.eval_epsilon else q_values.argmax()
        reward, terminated = episode.step(int(action))
        yield EvalStep(q_values.max().item(), reward * args.reward_scale, terminated)


def evaluate_policy(agent: Agent, run: Run) -> None:
    """Run a fixed number of complete episodes in one env, so that the mean is not biased toward short episodes."""
    args = agent.args
    is_final = args.eval_only or agent.step >= args.total_timesteps
    episode_count = args.eval_episodes or min(max(args.total_timesteps // 500, 1), 100)
    if not is_final:
        episode_count = math.ceil(episode_count / 10)

    network = copy_network(agent)
    returns = []
    episodes: list[list[EvalStep]] = []
    with fork_rng(args.seed) as rng, ExitStack() as stack:
        try:
            env = stack.enter_context(make_env(args))
            env.reset(seed=0)
        except Exception as error:
            if is_final:
                raise
            tqdm.write(f"Step {agent.step}: evaluation skipped, because a second env cannot be opened: {error!r}")
            return

        for seed in rng.integers(2**31, size=episode_count).tolist():
            episode = Episode(env, [seed])
            episodes.append([])
            for step in run_episode(agent, network, episode, rng):
                episodes[-1].append(step)
                if run.stop_signals:
                    return
            returns.append(episode.total_reward)

    max_steps = min(args.eval_max_steps, inspect_env(args.env_id).spec.max_episode_steps or math.inf)
    report = summarize_episodes(agent, returns, episodes, max_steps)
    report["protocol"] = {"env_id": args.env_id, "epsilon": args.eval_epsilon, "max_steps": args.eval_max_steps}

    run.directory.save_evaluation(agent, report)
    run.logger.log_evaluation(agent, report)
    run.on_evaluation(report)


def copy_network(agent: Agent) -> Any:
    """Evaluation uses a copy, so that it cannot change training."""
    return copy.deepcopy(agent.q_network).requires_grad_(False).eval()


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
        make_env(args, render_mode="rgb_array") as env,
        import_module("imageio.v2").get_writer(
            path, fps=env.metadata.get("render_fps", 30), macro_block_size=2
        ) as writer,
    ):
        episode = Episode(env, [int(rng.integers(2**31))])
        for _ in run_episode(agent, copy_network(agent), episode, rng):
            writer.append_data(env.render())
    path.replace(path.with_name("video.mp4"))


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
    with add_error_context(f"--env-id {args.env_id!r}"):
        validate_env(args)
    with add_error_context(f"--buffer-size {args.buffer_size}"):
        make_replay_buffer(args)

    config = read_json(RunDirectory(args).path / "config.json")
    if args.end_lr_fraction == 0 and args.total_timesteps > config.get("schedule_steps", math.inf):
        raise RunError("cannot extend the run, because --end-lr-fraction 0 has decayed its learning rate to 0")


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
        torch.set_num_threads(1)  # more threads are slower at this size
        logger = Logger(agent, directory, stack)
        run = Run(directory, logger, catch_stop_signals(stack), on_evaluation)

        if agent.step < args.total_timesteps and not args.eval_only:
            with make_env(args) as env:
                try:
                    run_training_loop(agent, env, replay, run)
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
