"""MADDPG with prioritized replay (Lowe et al., 2017, arXiv 1706.02275; Schaul et al., 2016, arXiv 1511.05952).

Each agent has an actor on its own observation, and a critic on all observations and actions.
It runs PettingZoo parallel envs with continuous actions and a fixed set of agents, and requires the mpe extra.
Counts and frequencies are in env steps, and an episodic return is the mean over the agents.

    python extras/maddpg_per.py --env-id simple_speaker_listener_v4
"""

import copy
import ctypes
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
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from importlib.metadata import distributions, version
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal
from zlib import crc32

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
    env_id: str = "simple_speaker_listener_v4"  # an mpe2 task, a PettingZoo id, or a module with `parallel_env`
    env_kwargs: str = "{}"  # the env's keyword arguments, as a JSON object
    seed: NonNegativeInt = 1  # seeds the weights, the env, exploration and the replay buffer
    hidden_sizes: tuple[PositiveInt, ...] = (400, 300)  # widths of the ReLU layers of each actor and critic
    buffer_size: PositiveInt = 1_000_000  # replay buffer capacity, in steps
    learning_starts: NonNegativeInt = 2000  # steps before the first update; random unless --load-model
    train_frequency: PositiveInt = 8  # steps between updates of all agents
    gradient_steps: PositiveInt = 1  # gradient steps per update
    batch_size: Annotated[int, Field(ge=1, le=65535)] = 128  # transitions per gradient step
    gamma: UnitInterval = 0.95  # discount factor
    n_step: PositiveInt = 1  # length of the n-step return
    tau: Annotated[UnitInterval, Field(gt=0)] = 0.01  # Polyak averaging coefficient, applied after each gradient step
    learning_rate: PositiveFloat = 1e-3  # Adam's learning rate for the critics
    actor_learning_rate: PositiveFloat = 1e-3  # Adam's learning rate for the actors
    action_penalty: NonNegativeFloat = 1e-3  # weight of the actors' squared logits, which keeps tanh from saturating
    max_grad_norm: NonNegativeFloat = 0.0  # gradient clipping threshold of each network; 0 disables clipping
    noise_theta: UnitInterval = 0.15  # mean reversion rate of the Ornstein-Uhlenbeck noise
    noise_sigma: NonNegativeFloat = 0.3  # standard deviation of its increments, for actions in [-1, 1]
    start_noise: NonNegativeFloat = 1.0  # initial noise scale
    end_noise: NonNegativeFloat = 0.3  # final noise scale
    exploration_fraction: NonNegativeFloat = 0.8  # fraction of total_timesteps over which the noise scale decays
    prioritized_replay: bool = True  # sample transitions by the critics' mean TD error instead of uniformly
    prioritized_replay_alpha: UnitInterval = 0.6  # sampling probability is proportional to priority ** alpha
    prioritized_replay_beta: UnitInterval = 0.4  # initial importance-sampling exponent; it is annealed to 1
    prioritized_replay_eps: PositiveFloat = 0.01  # added to each priority, so that none is 0
    load_model: str | None = None  # path of the initial weights
    eval_only: bool = False  # evaluate --load-model without training


@dataclass
class Args(Hyperparameters):
    total_timesteps: Annotated[int, Field(ge=1, le=2**62)] = 80_000  # training steps; increase it to extend a run
    run_dir: str | None = None  # directory to write to or resume from; None: a new one in runs/
    log_frequency: PositiveInt = 100  # steps between logged losses
    checkpoint_frequency: PositiveInt = 20_000  # steps between checkpoints
    eval_frequency: NonNegativeInt = 10_000  # steps between evaluations of a tenth of the episodes; 0: final only
    eval_episodes: Annotated[int, Field(ge=1, le=65535)] | None = None  # None: total_timesteps / 500, from 1 to 100
    eval_max_steps: PositiveInt = 27_000  # truncation limit of evaluation episodes
    capture_video: bool = False  # record the final evaluation's first episode to video.mp4
    save_model: bool = False  # also save model.pt under CleanRL's name, {exp_name}.cleanrl_model
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # W&B project
    wandb_entity: str | None = None  # W&B entity
    cuda: bool = True  # use a CUDA GPU if available
    torch_deterministic: bool = True  # use only deterministic cuDNN algorithms
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of the hidden layers; auto: bf16 on CPUs that support it


# ---- Algorithm
class MLP(nn.Module):
    """ReLU layers and a linear output, initialized as in the DDPG paper."""

    def __init__(self, sizes: list[int], dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype  # of the hidden layers' arithmetic on batches; the weights and the output stay float32
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes[:-1]))  # within ±1/sqrt(fan-in)
        self.output = nn.Linear(sizes[-2], sizes[-1])
        for parameter in self.output.parameters():
            nn.init.uniform_(parameter, -3e-3, 3e-3)

    def forward(self, x: Tensor) -> Tensor:
        enabled = self.dtype != torch.float32 and x.ndim > 1
        with torch.autocast(x.device.type, self.dtype, enabled=enabled, cache_enabled=False):
            for layer in self.hidden:
                x = layer(x).relu_()
        return self.output(x.float())


class MultiAgentActorCritic(nn.Module):
    """Every agent's actor and critic. Observations and actions are concatenated over the agents."""

    def __init__(self, args: Args, obs_sizes: list[int], action_sizes: list[int], dtype: torch.dtype) -> None:
        super().__init__()
        self.obs_sizes, self.action_sizes = obs_sizes, action_sizes
        sizes, critic_inputs = zip(obs_sizes, action_sizes, strict=True), sum(obs_sizes + action_sizes)
        self.actors = nn.ModuleList(MLP([inputs, *args.hidden_sizes, outputs], dtype) for inputs, outputs in sizes)
        self.critics = nn.ModuleList(MLP([critic_inputs, *args.hidden_sizes, 1], dtype) for _ in obs_sizes)

    def compute_logits(self, obs: Tensor) -> list[Tensor]:
        """Return each actor's output before tanh, from its own observation."""
        return [actor(part) for actor, part in zip(self.actors, obs.split(self.obs_sizes, -1), strict=True)]

    def compute_actions(self, obs: Tensor) -> Tensor:
        return torch.cat(self.compute_logits(obs), -1).tanh()

    def compute_values(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Return each critic's value for its own agent, (B, agents)."""
        inputs = torch.cat([obs, actions], 1)
        return torch.cat([critic(inputs) for critic in self.critics], 1)


def compute_critic_loss(agent: Agent, batch: Batch[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sum of the critics' losses, the sampled actions' Q-values and the priorities."""
    obs, next_obs = batch.obs[:, 0], batch.next_obs[:, 0]  # (B, obs_size): the replay buffer stacks one frame
    with torch.no_grad():
        next_values = agent.target_team.compute_values(next_obs, agent.target_team.compute_actions(next_obs))
        td_target = batch.returns + batch.discounts[:, None] * next_values  # (B, agents), from each agent's rewards
    q_values = agent.team.compute_values(obs, batch.actions)  # (B, agents)
    loss = (batch.weights[:, None] * F.mse_loss(q_values, td_target, reduction="none")).mean(0).sum()
    return loss, q_values.detach(), (td_target - q_values.detach()).abs().mean(1)


def compute_actor_loss(agent: Agent, batch: Batch[Tensor]) -> Tensor:
    """Sum over the actors. Each maximizes its own critic, given the other agents' sampled actions."""
    obs, actions = batch.obs[:, 0], batch.actions.split(agent.team.action_sizes, 1)
    losses = []
    for i, logits in enumerate(agent.team.compute_logits(obs)):
        q_values = agent.team.critics[i](torch.cat([obs, *actions[:i], logits.tanh(), *actions[i + 1 :]], 1))  # (B, 1)
        losses.append(agent.args.action_penalty * logits.square().mean() - q_values.mean())
    return torch.stack(losses).sum()


def run_training_loop(agent: Agent, run: Run, replay: ReplayBuffer, stack: ExitStack) -> None:
    args = agent.args
    env = stack.enter_context(closing(make_env(args)))
    episode = restore_episode(env, agent.record, agent.episode_checksum) if agent.record else None
    while agent.step < args.total_timesteps and not run.stop_signals:
        if episode is None or episode.done:
            episode = Episode(env, int(agent.rng.integers(2**31)))
            agent.noise = [0.0] * len(agent.noise)
            replay.add(episode.obs[None], np.zeros((1, len(agent.noise))), episode.returns[None], [False], first=[True])
        action = agent.select_action(episode.obs)
        rewards, terminated = episode.step(action)
        replay.add(episode.obs[None], action[None], rewards[None], [terminated], first=[False])
        agent.record, agent.episode_checksum = [episode.seed, episode.actions], episode.checksum
        agent.step += 1
        if agent.step > args.learning_starts and agent.step % args.train_frequency == 0 and len(replay):
            for _ in range(args.gradient_steps):
                agent.update_network(replay)
                agent.update_target_network()
        if agent.step % args.log_frequency == 0:
            schedules = {"charts/noise_scale": agent.get_noise_scale(), "charts/beta": agent.get_beta()}
            run.log_metrics(schedules | agent.metrics, replay)
        if args.eval_frequency and agent.step % args.eval_frequency == 0 and agent.step < args.total_timesteps:
            evaluate_policy(agent, run)
        run.end_iteration(replay, [(episode.returns.mean(), len(episode.actions))] if episode.done else [])
        run.update_thread_count()


class Agent:
    # A checkpoint holds every attribute that is not named here.
    transient = ("args", "device", "dtype", "metrics")
    q_network = property(lambda self: self.team)  # the names under which `Run` loads and saves the weights
    target_network = property(lambda self: self.target_team)

    def __init__(self, args: Args) -> None:
        seed_everything(args.seed)
        self.args = args
        self.rng = np.random.default_rng(args.seed)
        self.step = 0
        self.schedule_steps = args.total_timesteps  # extending a run does not stretch its schedules
        self.metrics: dict[str, Tensor] = {}  # of the last gradient step, on the device
        self.record: list[Any] = []  # the seed and the actions of the episode in progress
        self.episode_checksum = 0
        self.device, self.dtype = configure_device(args)
        with closing(make_env(args)) as env:
            obs_sizes, action_sizes = get_space_sizes(env)
        self.noise = [0.0] * sum(action_sizes)  # the state of the Ornstein-Uhlenbeck process
        self.team = MultiAgentActorCritic(args, obs_sizes, action_sizes, self.dtype).to(self.device)
        self.target_team = copy.deepcopy(self.team).requires_grad_(False).eval()
        self.optimizer = torch.optim.Adam(self.team.critics.parameters(), args.learning_rate, fused=True)
        self.optimizer.add_param_group({"params": self.team.actors.parameters(), "lr": args.actor_learning_rate})

    def get_learning_rate(self, step: int) -> float:
        return self.args.learning_rate  # the critics'; the actors' keeps its ratio to it

    def get_noise_scale(self) -> float:
        decay_steps = self.args.exploration_fraction * self.schedule_steps
        return float(np.interp(self.step, [0, decay_steps], [self.args.start_noise, self.args.end_noise]))

    def get_beta(self) -> float:
        initial = self.args.prioritized_replay_beta
        return min(initial + (1 - initial) / self.schedule_steps * self.step, 1.0)

    @torch.no_grad()
    def compute_action(self, obs: np.ndarray) -> np.ndarray:
        action = self.team.compute_actions(torch.from_numpy(obs).to(self.device)).cpu().numpy()
        if not np.isfinite(action).all():
            sys.exit(f"error: the action is not finite at step {self.step}")
        return action

    def select_action(self, obs: np.ndarray) -> np.ndarray:
        args, size = self.args, len(self.noise)
        if self.step < args.learning_starts and not args.load_model:
            return self.rng.uniform(-1, 1, size)
        noise = (1 - args.noise_theta) * np.array(self.noise) + args.noise_sigma * self.rng.standard_normal(size)
        self.noise = noise.tolist()
        return np.clip(self.compute_action(obs) + self.get_noise_scale() * noise, -1, 1)

    def update_network(self, replay: ReplayBuffer) -> None:
        set_learning_rate(self.optimizer, self.get_learning_rate(self.step))
        arrays = replay.sample(self.args.batch_size, self.get_beta())
        batch = Batch(*(torch.from_numpy(array).to(self.device) for array in arrays))
        self.optimizer.zero_grad()
        loss, q_values, priorities = compute_critic_loss(self, batch)
        loss.backward()
        actor_loss = compute_actor_loss(self, batch)
        actor_loss.backward(inputs=list(self.team.actors.parameters()))  # this loss must not train the critics
        for network in [*self.team.actors, *self.team.critics] if self.args.max_grad_norm else []:
            nn.utils.clip_grad_norm_(network.parameters(), self.args.max_grad_norm)
        self.optimizer.step()
        self.metrics = {"losses/td_loss": loss.detach(), "losses/q_values": q_values.mean()}
        self.metrics["losses/actor_loss"] = actor_loss.detach()
        if not priorities.isfinite().all():
            sys.exit(f"error: the loss is not finite at step {self.step}")
        replay.update_priorities(arrays.ids, priorities.cpu().numpy() + self.args.prioritized_replay_eps)

    @torch.no_grad()
    def update_target_network(self) -> None:
        tensors = ([*network.parameters(), *network.buffers()] for network in (self.target_team, self.team))
        for target, online in zip(*tensors, strict=True):
            target.lerp_(online, self.args.tau) if target.is_floating_point() else target.copy_(online)


def make_replay_buffer(args: Args) -> ReplayBuffer:
    with closing(make_env(args)) as env:
        obs_sizes, action_sizes = get_space_sizes(env)
    options: Any = {"n_step": args.n_step, "gamma": args.gamma, "seed": args.seed}
    options |= {"action_shape": [sum(action_sizes)], "action_dtype": "float32", "reward_shape": [len(obs_sizes)]}
    options["alpha"] = args.prioritized_replay_alpha if args.prioritized_replay else 0
    return ReplayBuffer(args.buffer_size, [sum(obs_sizes)], "float32", **options)


# ---- Environments
class Episode:
    """An episode in progress, with actions in [-1, 1]. `checksum` covers its observations and rewards."""

    def __init__(self, env: Any, seed: int, actions: Iterable[list[float]] = ()) -> None:
        self.env, self.names, self.seed = env, env.possible_agents, seed
        self.action_ranges = list(pairwise(np.cumsum([0, *get_space_sizes(env)[1]])))
        self.actions: list[list[float]] = []
        self.returns, self.done = np.zeros(len(self.names)), False
        self.observe(env.reset(seed=seed)[0])
        self.checksum = crc32(self.obs.tobytes())
        for action in actions:
            if not self.done:
                self.step(np.array(action))

    def observe(self, observations: dict[Any, Any]) -> None:
        if not self.done and set(self.env.agents) != set(self.names):
            sys.exit(f"error: expected a fixed set of agents, got {self.env.agents} after {len(self.actions)} steps")
        parts: Any = [gym.spaces.flatten(self.env.observation_space(name), observations[name]) for name in self.names]
        self.obs = np.concatenate(parts, dtype=np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return each agent's reward, and whether all agents terminated."""
        env_actions = {}
        for name, (start, end) in zip(self.names, self.action_ranges, strict=True):
            space = self.env.action_space(name)
            fraction = (action[start:end].astype(float).reshape(space.shape) + 1) / 2
            env_actions[name] = ((1 - fraction) * space.low + fraction * space.high).astype(space.dtype)
        observations, rewards, terminated, _, _ = self.env.step(env_actions)
        rewards = np.array([rewards[name] for name in self.names])
        self.returns, self.done = self.returns + rewards, not self.env.agents
        self.actions.append(action.tolist())
        self.observe(observations)
        self.checksum = crc32(self.obs.tobytes() + self.returns.tobytes() + bytes([self.done]), self.checksum)
        return rewards, all(terminated[name] for name in self.names)


def restore_episode(env: Any, record: list[Any], checksum: int) -> Episode | None:
    """Replay the seed and actions. Return None if the episode differs, as it does when the env ignores its seed."""
    checksum = checksum or Episode(env, *record).checksum  # older checkpoints have none, so compare two replays
    episode = Episode(env, *record)
    return episode if episode.checksum == checksum else None


def make_env(args: Args, **options: Any) -> Any:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame renders frames without a display
    sys.path += {os.getcwd()} - set(sys.path)  # for a module in the working directory
    name = f"mpe/{args.env_id}" if hasattr(import_module("mpe2"), args.env_id) else args.env_id
    if name.startswith("mpe/"):
        options["continuous_actions"] = True
    module = import_module("pettingzoo" if "/" in name else name)
    make = partial(module.make, "parallel", name) if "/" in name else module.parallel_env
    return make(**options | json.loads(args.env_kwargs))


def get_space_sizes(env: Any) -> tuple[list[int], list[int]]:
    """Return each agent's flattened observation size, and each agent's action size."""
    obs_sizes = [gym.spaces.flatdim(env.observation_space(name)) for name in env.possible_agents]
    return obs_sizes, [gym.spaces.flatdim(env.action_space(name)) for name in env.possible_agents]


def validate_env(env: Any) -> None:
    """Check the spaces, and run up to 1,000 random steps to detect a changing set of agents."""
    if not (isinstance(env, import_module("pettingzoo").ParallelEnv) and getattr(env, "possible_agents", None)):
        raise ValueError("expected a PettingZoo ParallelEnv with possible_agents")
    for name in env.possible_agents:
        actions, observations = env.action_space(name), env.observation_space(name)
        if not (isinstance(actions, gym.spaces.Box) and actions.is_bounded() and actions.low.dtype.kind == "f"):
            raise ValueError(f"the action_space of {name} must be a bounded floating-point Box, got {actions}")
        if not observations.is_np_flattenable:
            raise ValueError(f"the observation_space of {name} must have a fixed size, got {observations}")
    episode, rng, action_size = Episode(env, 0), np.random.default_rng(0), sum(get_space_sizes(env)[1])
    while not episode.done and len(episode.actions) < 1000:
        episode.step(rng.uniform(-1, 1, action_size))


# ---- Evaluation
@torch.no_grad()
def evaluate_policy(agent: Agent, run: Run, capture_video: bool = False) -> None:
    """Run a fixed number of complete episodes without noise, so that the mean is not biased toward short episodes."""
    args = agent.args
    is_final = args.eval_only or agent.step >= args.total_timesteps
    episode_count = args.eval_episodes or min(max(args.total_timesteps // 500, 1), 100)
    returns: list[np.ndarray] = []  # per agent
    trajectories: list[list[tuple]] = []  # (mean Q, mean reward, terminated, action) per step
    with run.evaluation_mode() as rng, ExitStack() as stack:
        try:
            env = stack.enter_context(closing(make_env(args)))
            env.reset(seed=0)
        except Exception as error:
            if is_final:
                raise
            tqdm.write(f"Step {agent.step}: evaluation skipped, because a second env cannot be opened: {error!r}")
            return
        seeds = rng.integers(2**31, size=episode_count if is_final else math.ceil(episode_count / 10)).tolist()
        for seed in seeds:
            episode, observations, outcomes = Episode(env, seed), [], []
            while not episode.done and len(episode.actions) < args.eval_max_steps:
                if run.stop_signals:
                    return
                observations.append(episode.obs)
                rewards, terminated = episode.step(action := agent.compute_action(episode.obs))
                outcomes.append((rewards.mean(), terminated, action))
            obs, actions = (torch.tensor(x, device=agent.device) for x in (np.array(observations), episode.actions))
            q_values = agent.team.compute_values(obs, actions).mean(1).tolist()
            returns.append(episode.returns)
            trajectories.append([(value, *outcome) for value, outcome in zip(q_values, outcomes, strict=True)])
    values = {f"return_of_{name}": mean for name, mean in zip(episode.names, np.mean(returns, 0), strict=True)}
    values |= compute_mean_values(trajectories, args.gamma, args.eval_max_steps)
    protocol = {"env_kwargs": args.env_kwargs, "max_steps": args.eval_max_steps}
    run.save_evaluation(np.mean(returns, 1).tolist(), trajectories, values, protocol)
    if capture_video:
        frames = render_frames(args, seeds[0], [action for *_, action in trajectories[0]])
        run.save_video(frames, env.metadata.get("render_fps", 30))


def render_frames(args: Args, seed: int, actions: list[np.ndarray]) -> Iterator[np.ndarray]:
    with closing(make_env(args, render_mode="rgb_array")) as env:
        episode = Episode(env, seed)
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
    optional = [("wandb", "track")] * args.track + [("imageio-ffmpeg", "video")] * args.capture_video
    for package, extra in [("mpe2", "mpe"), ("pettingzoo", "mpe"), *optional]:
        with exit_on_error(f"the `{extra}` extra is required"):
            version(package)
    context = f"--env-id {args.env_id!r} with --env-kwargs {args.env_kwargs!r}"
    options = {"render_mode": "rgb_array"} if args.capture_video else {}
    with exit_on_error(context), closing(make_env(args, **options)) as env:
        validate_env(env)
        if args.capture_video and np.ndim(env.render()) != 3:
            raise ValueError("--capture-video requires render_mode='rgb_array'")
        obs_sizes, action_sizes = get_space_sizes(env)
    sizes = [sum(obs_sizes + action_sizes), *args.hidden_sizes, max(action_sizes)]  # bounds an actor and a critic
    network_bytes = sum(20 * inputs * outputs + 8 * args.batch_size * outputs for inputs, outputs in pairwise(sizes))
    if (byte_count := 2 * len(obs_sizes) * network_bytes) > psutil.virtual_memory().total:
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
