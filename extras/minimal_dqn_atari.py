"""Double DQN on Atari, and nothing else: no evaluation, resuming, other envs or CPU tuning.

A first read, or the start of your own script. The update is that of double_dqn_atari.py, which can evaluate model.pt.

    python extras/minimal_dqn_atari.py --env-id BreakoutNoFrameskip-v4
"""

import copy
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import trange

from dqn_replay import Batch, ReplayBuffer


@dataclass
class Args:
    exp_name: str = Path(__file__).stem  # part of the run directory's name
    env_id: str = "BreakoutNoFrameskip-v4"  # an ALE game
    seed: int = 1  # seeds the weights, the envs, exploration and the replay buffer
    total_timesteps: int = 10_000_000  # agent decisions of four frames each, summed over the envs
    num_envs: int = 32  # the updates per step do not depend on it
    buffer_size: int = 1_000_000  # replay buffer capacity, in steps
    learning_starts: int = 80_000  # random steps before the first update
    train_frequency: int = 4  # steps between updates
    batch_size: int = 32  # transitions per update
    gamma: float = 0.99  # discount factor
    n_step: int = 1  # length of the n-step return
    learning_rate: float = 1e-4  # of Adam
    target_network_frequency: int = 1000  # steps between target network updates
    start_e: float = 1.0  # initial epsilon
    end_e: float = 0.01  # final epsilon
    exploration_fraction: float = 0.1  # fraction of total_timesteps over which epsilon decays
    run_dir: str | None = None  # directory to write to; None: a new one in runs/
    log_frequency: int = 1000  # steps between logged losses
    cuda: bool = True  # use a CUDA GPU if available
    compile: bool = True  # on a GPU, capture the update as a CUDA graph; disable to debug


class QNetwork(nn.Module):
    """uint8 frames (B, 4, 84, 84) to action values (B, actions)."""

    def __init__(self, num_actions: int) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(4, 32, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(3136, 512),
            nn.ReLU(),
            nn.Linear(512, num_actions),
        )

    def forward(self, obs: Tensor) -> Tensor:
        return self.network(obs.contiguous(memory_format=torch.channels_last) / 255)


def compute_td_loss(q_network: QNetwork, target_network: QNetwork, batch: Batch[Tensor]) -> Tensor:
    with torch.no_grad():
        next_actions = q_network(batch.next_obs).argmax(1, keepdim=True)  # (B, 1)
        next_values = target_network(batch.next_obs).gather(1, next_actions).squeeze(1)  # (B,)
        td_target = batch.returns + batch.discounts * next_values  # (B,); discounts is gamma^n, or 0 if terminal
    q_values = q_network(batch.obs).gather(1, batch.actions[:, None]).squeeze(1)  # (B,)
    return F.mse_loss(q_values, td_target)


def capture_graph(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Run `function` three times, then capture it and replay the graph. Python numbers are frozen at capture."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []

    def run_graph(*tensors: Tensor) -> Tensor:
        if not inputs:
            inputs.extend(torch.empty_like(tensor) for tensor in tensors)
        for destination, tensor in zip(inputs, tensors, strict=True):
            destination.copy_(tensor)
        if len(outputs) < 3:
            outputs.append(function(*inputs))
            return outputs[-1]
        if len(outputs) == 3:
            with torch.cuda.graph(graph, stream=stream):
                outputs.append(function(*inputs))
        graph.replay()
        return outputs[-1]

    return run_graph


def check(args: Args) -> None:
    if args.env_id not in gym.registry or "game" not in gym.spec(args.env_id).kwargs:
        raise ValueError(f"--env-id must be an ALE game, such as PongNoFrameskip-v4, got {args.env_id!r}")
    for pattern in "events.*", "*.pt", "*.py":
        if args.run_dir and any(Path(args.run_dir).expanduser().glob(pattern)):
            raise FileExistsError(f"--run-dir {args.run_dir} already contains {pattern}, and this script cannot resume")


def train(args: Args) -> Path:
    check(args)
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns()}".replace("/", "_")
    run_dir = Path(args.run_dir or f"runs/{name}").expanduser()
    writer = SummaryWriter(run_dir)
    shutil.copy(__file__, run_dir)
    rows = "".join(f"\n|{flag}|{value}|" for flag, value in asdict(args).items())
    writer.add_text("hyperparameters", f"|param|value|\n|-|-|{rows}")

    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    on_gpu = device.type == "cuda"
    torch.backends.cudnn.deterministic = True
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")

    # ALE's vector env skips, pools, resizes and stacks the frames, and starts episodes with random no-ops.
    options: Any = gym.spec(args.env_id).kwargs
    envs = ale_py.AtariVectorEnv(
        options["game"],
        args.num_envs,
        repeat_action_probability=options["repeat_action_probability"],
        reward_clipping=False,
    )
    num_actions = int(envs.single_action_space.n)  # type: ignore[attr-defined]
    replay = ReplayBuffer(
        args.buffer_size, stack=4, num_envs=args.num_envs, n_step=args.n_step, gamma=args.gamma, seed=args.seed
    )

    q_network = QNetwork(num_actions).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    target_network = copy.deepcopy(q_network).requires_grad_(False)
    optimizer = torch.optim.Adam(q_network.parameters(), args.learning_rate, fused=True, capturable=on_gpu)

    def update(*tensors: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = compute_td_loss(q_network, target_network, Batch(*tensors))
        loss.backward()
        optimizer.step()
        return loss.detach()

    update_network = capture_graph(update) if on_gpu and args.compile else update

    obs, info = envs.reset(seed=rng.integers(2**31, size=args.num_envs))
    returns = np.zeros(args.num_envs)
    done = np.zeros(args.num_envs, bool)
    replay.add(obs[:, -1], np.zeros(args.num_envs, int), returns, done, first=~done)

    start_time = time.perf_counter()
    for first_step in trange(0, args.total_timesteps, args.num_envs, unit_scale=args.num_envs, unit="step"):
        # Act
        decay_steps = args.exploration_fraction * args.total_timesteps
        epsilon = np.interp(first_step, [0, decay_steps], [args.start_e, args.end_e])
        with torch.no_grad():
            greedy_actions = q_network(torch.from_numpy(obs).to(device)).argmax(1).cpu().numpy()
        explore = (rng.random(args.num_envs) < epsilon) | (first_step < args.learning_starts)
        actions = np.where(explore, rng.integers(num_actions, size=args.num_envs), greedy_actions)
        envs.send(actions)

        # Learn, while the emulators step
        for step in range(first_step + 1, first_step + args.num_envs + 1):
            if step > args.learning_starts and step % args.train_frequency == 0 and len(replay) > 0:
                batch = replay.sample(args.batch_size)
                loss = update_network(*(torch.from_numpy(array).to(device, non_blocking=True) for array in batch))
                if step % args.log_frequency < args.train_frequency:
                    writer.add_scalar("losses/td_loss", loss.item(), step)
            if step % args.target_network_frequency == 0:
                target_network.load_state_dict(q_network.state_dict())

        # Store the newest frame. The step after an episode's end resets that env, and a lost life ends the return.
        previous_lives = info["lives"]
        obs, rewards, terminated, truncated, info = envs.recv()
        life_lost = (info["lives"] > 0) & (info["lives"] < previous_lives)
        replay.add(obs[:, -1], actions, np.sign(rewards), terminated | life_lost, first=done)

        returns = np.where(done, 0, returns + rewards)
        done = terminated | truncated
        for episodic_return in returns[done]:
            writer.add_scalar("charts/episodic_return", episodic_return, step)
        if step % args.log_frequency < args.num_envs or step >= args.total_timesteps:
            writer.add_scalar("charts/SPS", step / (time.perf_counter() - start_time), step)

    torch.save(q_network.state_dict(), run_dir / "model.pt")
    writer.close()
    envs.close()
    return run_dir


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
