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
import re
import signal
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, fields, replace
from functools import cache
from importlib import import_module, metadata
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple
from zlib import crc32

import gymnasium as gym
import joblib
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from gymnasium.spaces import Box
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
LayerWidth = Annotated[int, Field(ge=1, le=16384)]


@dataclass(config=VALIDATION)
class Hyperparameters:  # a resumed run must keep all of these
    exp_name: Annotated[str, Field(pattern=r"^[^/\\]+$")] = SCRIPT.stem  # part of the run directory's name
    env_id: str = "simple_speaker_listener_v4"  # an mpe2 task, a PettingZoo id, or a module with `parallel_env`
    env_kwargs: str = "{}"  # the env's keyword arguments, as a JSON object
    seed: NonNegativeInt = 1  # seeds the weights, the env, exploration and the replay buffer
    hidden_sizes: tuple[LayerWidth, ...] = (400, 300)  # widths of the ReLU layers of each actor and critic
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


@dataclass(config=VALIDATION)
class Args(Hyperparameters):
    total_timesteps: Annotated[int, Field(ge=1, le=2**62)] = 80_000  # training steps; increase it to extend a run
    run_dir: str | None = None  # directory to write to or resume from; None: a new one in runs/
    log_frequency: PositiveInt = 100  # steps between logged losses
    checkpoint_frequency: PositiveInt = 20_000  # steps between checkpoints
    eval_frequency: NonNegativeInt = 10_000  # steps between evaluations of a tenth of the episodes; 0: final only
    eval_episodes: Annotated[int, Field(ge=1, le=65535)] | None = None  # None: total_timesteps / 500, from 1 to 100
    eval_max_steps: PositiveInt = 27_000  # truncation limit of evaluation episodes
    capture_video: bool = False  # record an episode of the final policy to video.mp4
    save_model: bool = False  # also save model.pt under CleanRL's name, {exp_name}.cleanrl_model
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanRL"  # W&B project
    wandb_entity: str | None = None  # W&B entity
    cuda: bool = True  # use a CUDA GPU if available
    torch_deterministic: bool = True  # use only deterministic cuDNN algorithms
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of the hidden layers; auto: bf16 where it is faster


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
        self.obs_sizes = obs_sizes
        self.action_sizes = action_sizes
        sizes = zip(obs_sizes, action_sizes, strict=True)
        critic_inputs = sum(obs_sizes + action_sizes)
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
    obs = batch.obs[:, 0]  # (B, obs_size): the replay buffer stacks one frame
    next_obs = batch.next_obs[:, 0]
    with torch.no_grad():
        next_values = agent.target_team.compute_values(next_obs, agent.target_team.compute_actions(next_obs))
        td_target = batch.returns + batch.discounts[:, None] * next_values  # (B, agents), from each agent's rewards
    q_values = agent.team.compute_values(obs, batch.actions)  # (B, agents)
    loss = (batch.weights[:, None] * F.mse_loss(q_values, td_target, reduction="none")).mean(0).sum()
    return loss, q_values.detach(), (td_target - q_values.detach()).abs().mean(1)


def compute_actor_loss(agent: Agent, batch: Batch[Tensor]) -> Tensor:
    """Sum over the actors. Each maximizes its own critic, given the other agents' sampled actions."""
    obs = batch.obs[:, 0]
    actions = batch.actions.split(agent.team.action_sizes, 1)
    losses = []
    for i, logits in enumerate(agent.team.compute_logits(obs)):
        q_values = agent.team.critics[i](torch.cat([obs, *actions[:i], logits.tanh(), *actions[i + 1 :]], 1))  # (B, 1)
        losses.append(agent.args.action_penalty * logits.square().mean() - q_values.mean())
    return torch.stack(losses).sum()


def run_training_loop(agent: Agent, env: Any, replay: ReplayBuffer, run: Run) -> None:
    args = agent.args
    episode = restore_episode(env, agent.record, agent.episode_checksum) if agent.record else None

    while agent.step < args.total_timesteps and not run.stop_signals:
        # Start an episode
        if episode is None or episode.done:
            with rewind_on_error(agent):
                episode = Episode(env, int(agent.rng.integers(2**31)))
            agent.noise = [0.0] * len(agent.noise)
            replay.add(episode.obs[None], [agent.noise], episode.returns[None], [False], first=[True])
            agent.record_episode(episode)

        # Act
        with rewind_on_error(agent):
            action = agent.select_action(episode.obs)
            rewards, terminated = episode.step(action)
        replay.add(episode.obs[None], action[None], rewards[None], [terminated], first=[False])
        agent.record_episode(episode)
        agent.step += 1

        # Learn
        if agent.step > args.learning_starts and agent.step % args.train_frequency == 0 and len(replay) > 0:
            for _ in range(args.gradient_steps):
                agent.update_network(replay)
                agent.update_target_network()

        # Log, evaluate and save
        run.logger.log_episodes(agent.step, [(episode.returns.mean(), len(episode.actions))] if episode.done else [])
        if agent.is_due(args.log_frequency):
            schedules = {"charts/noise_scale": agent.get_noise_scale(), "charts/beta": agent.get_beta()}
            run.logger.log_training(agent, replay, schedules)
        if agent.step < args.total_timesteps:
            if agent.is_due(args.eval_frequency):
                evaluate_policy(agent, run)
            if agent.is_due(args.checkpoint_frequency):
                run.directory.save_checkpoint(agent, replay)
        run.thread_limiter.update()


class Agent:
    # A checkpoint holds every attribute that is not named here.
    transient = ("args", "device", "dtype", "metrics")
    q_network = property(lambda self: self.team)  # the names under which the weights are loaded and saved
    target_network = property(lambda self: self.target_team)

    def __init__(self, args: Args) -> None:
        seed_everything(args.seed)
        self.args = args
        self.device, self.dtype = configure_device(args)
        self.rng = default_rng(args.seed)
        self.step = 0
        self.schedule_steps = args.total_timesteps  # extending a run does not stretch its schedules
        self.metrics: dict[str, Tensor] = {}  # of the last gradient step, on the device
        self.record: list[Any] = []  # the seed and the actions of the episode in progress
        self.episode_checksum = 0
        with closing(make_env(args)) as env:
            obs_sizes, action_sizes = get_space_sizes(env)
        self.noise = [0.0] * sum(action_sizes)  # the state of the Ornstein-Uhlenbeck process

        self.team = MultiAgentActorCritic(args, obs_sizes, action_sizes, self.dtype).to(self.device)
        self.target_team = copy.deepcopy(self.team).requires_grad_(False).eval()
        self.optimizer = torch.optim.Adam(self.team.critics.parameters(), args.learning_rate, fused=True)
        self.optimizer.add_param_group({"params": self.team.actors.parameters(), "lr": args.actor_learning_rate})

    def is_due(self, frequency: int) -> bool:
        """Whether the step is a multiple of `frequency`. 0 means never."""
        return frequency > 0 and self.step % frequency == 0

    def get_noise_scale(self) -> float:
        decay_steps = self.args.exploration_fraction * self.schedule_steps
        return float(np.interp(self.step, [0, decay_steps], [self.args.start_noise, self.args.end_noise]))

    def get_beta(self) -> float:
        return float(np.interp(self.step, [0, self.schedule_steps], [self.args.prioritized_replay_beta, 1]))

    def select_action(self, obs: np.ndarray) -> np.ndarray:
        args = self.args
        size = len(self.noise)
        if self.step < args.learning_starts and not args.load_model:
            return self.rng.uniform(-1, 1, size)

        noise = (1 - args.noise_theta) * np.array(self.noise) + args.noise_sigma * self.rng.standard_normal(size)
        self.noise = noise.tolist()
        return np.clip(compute_action(self, self.team, obs) + self.get_noise_scale() * noise, -1, 1)

    def record_episode(self, episode: Episode) -> None:
        self.record = [episode.seed, episode.actions]
        self.episode_checksum = episode.checksum

    def update_network(self, replay: ReplayBuffer) -> None:
        arrays = replay.sample(self.args.batch_size, self.get_beta())
        batch = Batch(*(torch.from_numpy(array).to(self.device) for array in arrays))

        self.optimizer.zero_grad()
        loss, q_values, priorities = compute_critic_loss(self, batch)
        loss.backward()
        actor_loss = compute_actor_loss(self, batch)
        actor_loss.backward(inputs=list(self.team.actors.parameters()))  # this loss must not train the critics
        if self.args.max_grad_norm:
            for network in *self.team.actors, *self.team.critics:
                nn.utils.clip_grad_norm_(network.parameters(), self.args.max_grad_norm)
        self.optimizer.step()

        self.metrics = {
            "losses/td_loss": loss.detach(),
            "losses/q_values": q_values.mean(),
            "losses/actor_loss": actor_loss.detach(),
        }
        if not priorities.isfinite().all():
            raise RunError(f"the loss is not finite at step {self.step}")
        replay.update_priorities(arrays.ids, priorities.cpu().numpy() + self.args.prioritized_replay_eps)

    @torch.no_grad()
    def update_target_network(self) -> None:
        targets = [*self.target_team.parameters(), *self.target_team.buffers()]
        sources = [*self.team.parameters(), *self.team.buffers()]
        for target, source in zip(targets, sources, strict=True):
            if target.is_floating_point():
                target.lerp_(source, self.args.tau)
            else:
                target.copy_(source)


@torch.no_grad()
def compute_action(agent: Agent, team: MultiAgentActorCritic, obs: np.ndarray) -> np.ndarray:
    action = team.compute_actions(torch.from_numpy(obs).to(agent.device)).cpu().numpy()
    if not np.isfinite(action).all():
        raise RunError(f"the action is not finite at step {agent.step}")
    return action


def make_replay_buffer(args: Args) -> ReplayBuffer:
    with closing(make_env(args)) as env:
        obs_sizes, action_sizes = get_space_sizes(env)
    return ReplayBuffer(
        args.buffer_size,
        [sum(obs_sizes)],
        "float32",
        n_step=args.n_step,
        gamma=args.gamma,
        alpha=args.prioritized_replay_alpha if args.prioritized_replay else 0,
        seed=args.seed,
        action_shape=[sum(action_sizes)],
        action_dtype="float32",
        reward_shape=[len(obs_sizes)],
    )


# ---- Environments
class Episode:
    """An episode in progress, with actions in [-1, 1]. `checksum` covers its observations and rewards."""

    def __init__(self, env: Any, seed: int, actions: Iterable[list[float]] = ()) -> None:
        self.env = env
        self.names = env.possible_agents
        self.seed = seed
        self.action_ranges = list(pairwise(np.cumsum([0, *get_space_sizes(env)[1]])))
        self.actions: list[list[float]] = []
        self.returns = np.zeros(len(self.names))
        self.done = False
        self.obs = self.concatenate_observations(env.reset(seed=seed)[0])
        self.checksum = crc32(self.obs.tobytes())

        for action in actions:
            if not self.done:
                self.step(np.array(action))

    def concatenate_observations(self, observations: dict) -> np.ndarray:
        if not self.done and set(self.env.agents) != set(self.names):
            raise RunError(f"expected a fixed set of agents, got {self.env.agents} after {len(self.actions)} steps")
        parts: Any = [gym.spaces.flatten(self.env.observation_space(name), observations[name]) for name in self.names]
        return np.concatenate(parts, dtype=np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return each agent's reward, and whether all agents terminated."""
        env_actions = {}
        for name, (start, end) in zip(self.names, self.action_ranges, strict=True):
            space = self.env.action_space(name)
            fraction = (action[start:end].astype(float).reshape(space.shape) + 1) / 2
            env_actions[name] = ((1 - fraction) * space.low + fraction * space.high).astype(space.dtype)
        observations, rewards, terminated, _, _ = self.env.step(env_actions)

        rewards = np.array([rewards[name] for name in self.names])
        self.returns = self.returns + rewards
        self.done = not self.env.agents
        self.actions.append(action.tolist())
        self.obs = self.concatenate_observations(observations)
        self.checksum = crc32(self.obs.tobytes() + self.returns.tobytes() + bytes([self.done]), self.checksum)
        return rewards, all(terminated[name] for name in self.names)


def restore_episode(env: Any, record: list[Any], checksum: int) -> Episode | None:
    """Replay the seed and actions. Return None if the episode differs, as it does when the env ignores its seed."""
    checksum = checksum or Episode(env, *record).checksum  # older checkpoints have none, so compare two replays
    episode = Episode(env, *record)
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


def make_env(args: Args, **options: Any) -> Any:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame renders frames without a display
    if os.getcwd() not in sys.path:  # for a module in the working directory
        sys.path.append(os.getcwd())

    name = f"mpe/{args.env_id}" if hasattr(import_module("mpe2"), args.env_id) else args.env_id
    if name.startswith("mpe/"):
        options["continuous_actions"] = True
    options |= json.loads(args.env_kwargs)
    if "/" in name:
        return import_module("pettingzoo").make("parallel", name, **options)
    return import_module(name).parallel_env(**options)


def get_space_sizes(env: Any) -> tuple[list[int], list[int]]:
    """Return each agent's flattened observation size, and each agent's action size."""
    obs_sizes = [gym.spaces.flatdim(env.observation_space(name)) for name in env.possible_agents]
    return obs_sizes, [gym.spaces.flatdim(env.action_space(name)) for name in env.possible_agents]


def validate_env(args: Args) -> None:
    """Check the spaces, and run up to 1,000 random steps to detect a changing set of agents."""
    options = {"render_mode": "rgb_array"} if args.capture_video else {}
    with closing(make_env(args, **options)) as env:
        if not (isinstance(env, import_module("pettingzoo").ParallelEnv) and getattr(env, "possible_agents", None)):
            raise ValueError("expected a PettingZoo ParallelEnv with possible_agents")
        for name in env.possible_agents:
            actions = env.action_space(name)
            if not (isinstance(actions, Box) and actions.is_bounded() and actions.low.dtype.kind == "f"):
                raise ValueError(f"the action_space of {name} must be a bounded floating-point Box, got {actions}")
            observations = env.observation_space(name)
            if not observations.is_np_flattenable:
                raise ValueError(f"the observation_space of {name} must have a fixed size, got {observations}")

        episode = Episode(env, 0)
        rng = default_rng(0)
        action_size = sum(get_space_sizes(env)[1])
        while not episode.done and len(episode.actions) < 1000:
            episode.step(rng.uniform(-1, 1, action_size))
        if args.capture_video and np.ndim(env.render()) != 3:
            raise ValueError("--capture-video requires render_mode='rgb_array'")


# ---- Evaluation
class EvalStep(NamedTuple):
    predicted_value: float
    reward: float
    terminated: bool


def run_episode(agent: Agent, team: MultiAgentActorCritic, episode: Episode) -> Iterator[tuple]:
    """Act without noise. Yield each step's observation, its mean reward, and whether it terminated."""
    while not episode.done and len(episode.actions) < agent.args.eval_max_steps:
        obs = episode.obs
        rewards, terminated = episode.step(compute_action(agent, team, obs))
        yield obs, rewards.mean(), terminated


def evaluate_policy(agent: Agent, run: Run) -> None:
    """Run a fixed number of complete episodes in one env, so that the mean is not biased toward short episodes."""
    args = agent.args
    is_final = args.eval_only or agent.step >= args.total_timesteps
    episode_count = args.eval_episodes or min(max(args.total_timesteps // 500, 1), 100)
    if not is_final:
        episode_count = math.ceil(episode_count / 10)

    team = copy_network(agent)
    returns = []  # of each episode and agent
    episodes: list[list[EvalStep]] = []
    with fork_rng(args.seed) as rng, ExitStack() as stack:
        try:
            env = stack.enter_context(closing(make_env(args)))
            env.reset(seed=0)
        except Exception as error:
            if is_final:
                raise
            tqdm.write(f"Step {agent.step}: evaluation skipped, because a second env cannot be opened: {error!r}")
            return

        for seed in rng.integers(2**31, size=episode_count).tolist():
            episode = Episode(env, seed)
            steps = []
            for step in run_episode(agent, team, episode):
                steps.append(step)
                if run.stop_signals:
                    return

            observations, rewards, terminations = zip(*steps, strict=True)
            obs = torch.tensor(np.array(observations), device=agent.device)
            q_values = team.compute_values(obs, torch.tensor(episode.actions, device=agent.device)).mean(1).tolist()
            episodes.append(list(map(EvalStep, q_values, rewards, terminations, strict=True)))
            returns.append(episode.returns)

    report = summarize_episodes(agent, np.mean(returns, 1).tolist(), episodes, args.eval_max_steps)
    for name, mean_return in zip(episode.names, np.mean(returns, 0), strict=True):
        report[f"return_of_{name}"] = mean_return
    report["protocol"] = {"env_id": args.env_id, "env_kwargs": args.env_kwargs, "max_steps": args.eval_max_steps}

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
        closing(make_env(args, render_mode="rgb_array")) as env,
        import_module("imageio.v2").get_writer(
            path, fps=env.metadata.get("render_fps", 30), macro_block_size=2
        ) as writer,
    ):
        episode = Episode(env, int(rng.integers(2**31)))
        for _ in run_episode(agent, copy_network(agent), episode):
            writer.append_data(env.render())
    path.replace(path.with_name("video.mp4"))


# ---- Device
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


# ---- Checkpoints
DEVICE_OPTIONS = "capturable", "fused", "foreach", "device_lr"  # of an optimizer; they are not restored
PROTOCOL_ARGS = "eval_episodes", "eval_max_steps"  # evaluations are comparable if these are equal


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
    with add_error_context("this script requires the `mpe` extra"):
        metadata.version("mpe2")
    with add_error_context(f"--env-id {args.env_id!r} with --env-kwargs {args.env_kwargs!r}"):
        validate_env(args)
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
            with closing(make_env(args)) as env:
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
