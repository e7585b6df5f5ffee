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
import signal
import sys
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cache
from importlib import import_module
from importlib.metadata import distributions, entry_points, version
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal
from zlib import crc32

import gymnasium as gym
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
LEGACY_ARGS: dict[str, Any] = {}  # the values in stored runs that predate these arguments


@dataclass(config=ConfigDict(allow_inf_nan=False, extra="forbid"))
class Hyperparameters:  # a resumed run must keep all of these
    exp_name: Annotated[str, Field(pattern=r"^[^/\\]+$")] = Path(__file__).stem  # part of the run directory's name
    env_id: str = "CartPole-v1"  # any gymnasium env; its observations are flattened to a vector
    seed: NonNegativeInt = 1  # seeds the weights, the env, exploration and the replay buffer
    double: bool = True  # the online network selects the target's action; otherwise this is plain DQN
    action_bins: Annotated[int, Field(ge=2, le=65535)] = 11  # evenly spaced values of a continuous action
    reward_scale: PositiveFloat = 1.0  # multiplies the training rewards, not the reported returns
    hidden_sizes: tuple[PositiveInt, ...] = (64, 64)  # widths of the ReLU layers
    buffer_size: PositiveInt = 100_000  # replay buffer capacity, in steps
    learning_starts: NonNegativeInt = 1000  # steps before the first update; random unless --load-model
    train_frequency: PositiveInt = 2  # steps between updates
    gradient_steps: PositiveInt = 1  # gradient steps per update
    batch_size: PositiveInt = 128  # transitions per gradient step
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


@dataclass
class Args(Hyperparameters):
    total_timesteps: Annotated[int, Field(ge=1, le=2**62)] = 50_000  # training steps; increase it to extend a run
    run_dir: str | None = None  # directory to write to or resume from; None: a new one in runs/
    log_frequency: PositiveInt = 100  # steps between logged losses
    checkpoint_frequency: PositiveInt = 20_000  # steps between checkpoints
    eval_frequency: NonNegativeInt = 10_000  # steps between evaluations of a tenth of the episodes; 0: final only
    eval_episodes: Annotated[int, Field(ge=1, le=65535)] | None = None  # None: total_timesteps / 500, from 1 to 100
    eval_epsilon: UnitInterval = 0.0  # epsilon during evaluation
    eval_max_steps: PositiveInt = 27_000  # truncation limit of evaluation episodes
    capture_video: bool = False  # record the final evaluation's first episode to video.mp4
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
        hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))]
        self.network = nn.Sequential(*hidden, nn.Linear(sizes[-1], num_actions))

    def forward(self, obs: Tensor) -> Tensor:
        return self.network(obs)


def compute_td_loss(agent: Agent, batch: Batch[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the loss and the Q-values of the sampled actions."""
    obs, next_obs = batch.obs[:, 0], batch.next_obs[:, 0]  # (B, obs_size): the replay buffer stacks one frame
    with torch.no_grad():
        next_q = agent.target_network(next_obs)  # (B, actions)
        next_actions = (agent.q_network(next_obs) if agent.args.double else next_q).argmax(1, keepdim=True)  # (B, 1)
        next_values = next_q.gather(1, next_actions).squeeze(1)  # (B,)
        td_target = batch.returns + batch.discounts * next_values  # (B,); discounts is gamma^n, or 0 if terminal
    q_values = agent.q_network(obs).gather(1, batch.actions[:, None]).squeeze(1)  # (B,)
    loss_function = F.huber_loss if agent.args.loss == "huber" else F.mse_loss
    return loss_function(q_values, td_target), q_values.detach()


def run_training_loop(agent: Agent, run: Run, replay: ReplayBuffer, stack: ExitStack) -> None:
    args = agent.args
    env = stack.enter_context(make_env(args))
    episode = restore_episode(env, agent.record, agent.episode_checksum) if agent.record else None
    while agent.step < args.total_timesteps and not run.stop_signals:
        if episode is None or episode.done:
            episode = Episode(env, [int(agent.rng.integers(2**31))])
            replay.add(episode.obs[None], actions=[0], rewards=[0.0], terminated=[False], first=[True])
        action = agent.select_action(episode.obs)
        reward, terminated = episode.step(action)
        replay.add(episode.obs[None], [action], [reward * args.reward_scale], [terminated], first=[False])
        agent.record, agent.episode_checksum = episode.history, episode.checksum
        agent.step += 1
        if agent.step > args.learning_starts:
            if agent.step % args.train_frequency == 0 and len(replay):
                for _ in range(args.gradient_steps):
                    agent.update_network(replay)
            if episode.done if args.target_per_episode else agent.step % args.target_network_frequency == 0:
                agent.update_target_network()
        if agent.step % args.log_frequency == 0:
            run.log_metrics({"charts/epsilon": agent.get_epsilon(), **agent.metrics}, replay)
        if args.eval_frequency and agent.step % args.eval_frequency == 0 and agent.step < args.total_timesteps:
            evaluate_policy(agent, run)
        run.end_iteration(replay, [(episode.total_reward, len(episode.history) - 1)] if episode.done else [])


class Agent:
    # A checkpoint holds every attribute that is not named here.
    transient = ("args", "device", "dtype", "metrics")

    def __init__(self, args: Args) -> None:
        torch.set_num_threads(1)  # more threads are slower at this size
        seed_everything(args.seed)
        self.args = args
        self.rng = np.random.default_rng(args.seed)
        self.step = 0
        self.schedule_steps = args.total_timesteps  # extending a run does not stretch its schedules
        self.metrics: dict[str, Tensor] = {}  # of the last gradient step, on the device
        self.record: list[int] = []  # the history of the episode in progress
        self.episode_checksum = 0
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.dtype = torch.float32
        with make_env(args) as env:
            obs_size, self.num_actions = gym.spaces.flatdim(env.observation_space), int(env.action_space.n)
        self.q_network = QNetwork(args, obs_size, self.num_actions).to(self.device)
        self.target_network = copy.deepcopy(self.q_network).requires_grad_(False).eval()
        self.optimizer = torch.optim.Adam(self.q_network.parameters(), eps=args.adam_eps, fused=True)

    def get_learning_rate(self, step: int) -> float:
        fraction = np.interp(step, [0, self.schedule_steps], [1, self.args.end_lr_fraction])
        return self.args.learning_rate * float(fraction)

    def get_epsilon(self) -> float:
        decay_steps = self.args.exploration_fraction * self.schedule_steps
        return float(np.interp(self.step, [0, decay_steps], [self.args.start_e, self.args.end_e]))

    @torch.no_grad()
    def compute_q_values(self, obs: np.ndarray) -> np.ndarray:
        return self.q_network(torch.from_numpy(obs).to(self.device)).cpu().numpy()

    def select_action(self, obs: np.ndarray) -> int:
        is_warm_up = self.step < self.args.learning_starts and not self.args.load_model
        if is_warm_up or self.rng.random() < self.get_epsilon():
            return int(self.rng.integers(self.num_actions))
        return int(self.compute_q_values(obs[None]).argmax())

    def update_network(self, replay: ReplayBuffer) -> None:
        set_learning_rate(self.optimizer, self.get_learning_rate(self.step))
        batch = Batch(*(torch.from_numpy(array).to(self.device) for array in replay.sample(self.args.batch_size)))
        self.optimizer.zero_grad()
        loss, q_values = compute_td_loss(self, batch)
        loss.backward()
        metrics = self.metrics = {"losses/td_loss": loss.detach(), "losses/q_values": q_values.mean()}
        if self.args.max_grad_norm:
            metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(self.q_network.parameters(), self.args.max_grad_norm)
        self.optimizer.step()

    def update_target_network(self) -> None:
        online_state, tau = self.q_network.state_dict(), self.args.tau  # parameters and buffers
        for target, online in zip(self.target_network.state_dict().values(), online_state.values(), strict=True):
            target.copy_(target.lerp(online, tau) if tau < 1 and target.is_floating_point() else online)


def make_replay_buffer(args: Args) -> ReplayBuffer:
    shape = [gym.spaces.flatdim(inspect_env(args.env_id).observation_space)]
    return ReplayBuffer(args.buffer_size, shape, "float32", n_step=args.n_step, gamma=args.gamma, seed=args.seed)


# ---- Environments
class Episode:
    """An episode in progress. `history` is its seed and actions; `checksum` covers its observations and rewards."""

    def __init__(self, env: gym.Env, history: list[int]) -> None:
        self.env = env
        self.history = history[:1]
        self.total_reward, self.done = 0.0, False
        self.obs, _ = env.reset(seed=history[0])
        self.checksum = crc32(self.obs)
        for action in history[1:]:
            if not self.done:
                self.step(action)

    def step(self, action: int) -> tuple[float, bool]:
        self.obs, reward, terminated, truncated, _ = self.env.step(action)
        self.history.append(action)
        self.total_reward += float(reward)
        self.done = terminated or truncated
        self.checksum = crc32(self.obs.tobytes() + f"{reward}{self.done}".encode(), self.checksum)
        return float(reward), bool(terminated)


def restore_episode(env: gym.Env, history: list[int], checksum: int) -> Episode | None:
    """Replay `history`. Return None if the episode differs, as it does when the env ignores its seed."""
    checksum = checksum or Episode(env, history).checksum  # older checkpoints have none, so compare two replays
    episode = Episode(env, history)
    return episode if episode.checksum == checksum else None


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


def make_env(args: Args, **options: Any) -> Any:
    """Flatten the observations to float32 vectors, and number the actions from 0."""
    space, actions = inspect_env(args.env_id).observation_space, inspect_env(args.env_id).action_space
    if not space.is_np_flattenable:
        raise ValueError(f"observation_space must have a fixed size, got {space}")
    if isinstance(actions, Discrete):
        choices = list(range(actions.start, actions.start + actions.n))
    elif isinstance(actions, Box) and actions.shape == (1,) and actions.is_bounded():
        choices = list(np.linspace(actions.low, actions.high, args.action_bins, dtype=actions.dtype))
    else:
        raise ValueError(f"action_space must be Discrete or a bounded Box of shape (1,), got {actions}")
    env = gym.make(args.env_id, disable_env_checker=True, **options)
    env = gym.wrappers.TransformAction(env, choices.__getitem__, Discrete(len(choices)))
    if not (isinstance(space, Box) and len(space.shape) == 1):
        env = gym.wrappers.FlattenObservation(env)
    return gym.wrappers.TransformObservation(env, lambda obs: np.array(obs, np.float32), env.observation_space)


# ---- Evaluation
def evaluate_policy(agent: Agent, run: Run, capture_video: bool = False) -> None:
    """Run a fixed number of complete episodes in one env, so that the mean is not biased toward short episodes."""
    args = agent.args
    is_final = args.eval_only or agent.step >= args.total_timesteps
    episode_count = args.eval_episodes or min(max(args.total_timesteps // 500, 1), 100)
    returns: list[float] = []
    trajectories: list[list[tuple]] = []  # (max Q, reward, terminated, action) per step
    with run.evaluation_mode() as rng, ExitStack() as stack:
        try:
            env = stack.enter_context(make_env(args))
            env.reset(seed=0)
        except Exception as error:
            if is_final:
                raise
            tqdm.write(f"Step {agent.step}: evaluation skipped, because a second env cannot be opened: {error!r}")
            return
        seeds = rng.integers(2**31, size=episode_count if is_final else math.ceil(episode_count / 10)).tolist()
        for seed in seeds:
            episode = Episode(env, [seed])
            trajectory: list[tuple] = []
            while not episode.done and len(trajectory) < args.eval_max_steps:
                if run.stop_signals:
                    return
                q_values = agent.compute_q_values(episode.obs[None])[0]
                action = int(rng.integers(agent.num_actions) if rng.random() < args.eval_epsilon else q_values.argmax())
                reward, terminated = episode.step(action)
                trajectory.append((float(q_values.max()), reward * args.reward_scale, terminated, action))
            returns.append(episode.total_reward)
            trajectories.append(trajectory)
    max_steps = min(args.eval_max_steps, inspect_env(args.env_id).spec.max_episode_steps or np.inf)
    values = compute_mean_values(trajectories, args.gamma, max_steps)
    run.save_evaluation(returns, trajectories, values, {"epsilon": args.eval_epsilon, "max_steps": args.eval_max_steps})
    if capture_video:
        frames = render_episode(args, seeds[0], [action for *_, action in trajectories[0]])
        run.save_video(frames, env.metadata.get("render_fps", 30))


def render_episode(args: Args, seed: int, actions: list[int]) -> Iterator[np.ndarray]:
    with make_env(args, render_mode="rgb_array") as env:
        episode = Episode(env, [seed])
        for action in actions:
            if not episode.done:
                episode.step(action)
                yield env.render()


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
def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """Write it in place to a tensor, which a CUDA graph reads. Parameter groups keep the ratios of their rates."""
    for group in optimizer.param_groups:
        if "lr_ratio" not in group and not torch.is_tensor(group["lr"]):
            group["lr_ratio"], weight = group["lr"] / optimizer.defaults["lr"], group["params"][0]
            group["lr"] = weight.new_empty((), dtype=torch.double if weight.is_cpu else torch.float)
        elif getattr(group["lr"], "_version", -1) != group.get("lr_version"):
            sys.exit("error: the optimizer's lr was modified outside set_learning_rate; edit Agent.get_learning_rate")
        group["lr_version"] = group["lr"].fill_(learning_rate * group["lr_ratio"])._version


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

    def log_scalars(self, scalars: dict[str, Any]) -> None:
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, float(value), self.agent.step)
            if not math.isfinite(value):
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
    with exit_on_error(f"--env-id {args.env_id!r}"):
        inspect_env(args.env_id, **{"render_mode": "rgb_array"} if args.capture_video else {})
        (env := make_env(args)).close()
    sizes = [gym.spaces.flatdim(env.observation_space), *args.hidden_sizes, int(env.action_space.n)]
    byte_count = sum(20 * inputs * outputs + 8 * args.batch_size * outputs for inputs, outputs in pairwise(sizes))
    if byte_count > psutil.virtual_memory().total:
        sys.exit(f"error: --hidden-sizes and --batch-size need {byte_count // 10**9:,} GB, more than the total memory")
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
