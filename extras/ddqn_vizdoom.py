"""Double DQN on ViZDoom, with a choice of exploration policies and networks (Kempka et al., 2016; arXiv 1605.02097).

The Atari scripts' algorithm on four grey frames of 60x80, with rewards scaled and not clipped. `explore` has the
three policies and `QNetwork` the three networks. Counts and periods are in steps: actions of four tics each, summed
over the envs. It needs the vizdoom extra.

    python extras/ddqn_vizdoom.py --env-id VizdoomBasic-v1
"""

import copy
import ctypes
import io
import json
import math
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import asdict, dataclass, fields
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NoReturn

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from dqn_replay import Batch, ReplayBuffer

SIMULATOR = "vizdoom"  # its version goes into config.json
TICS = 4  # that an action lasts; Doom runs at 35 a second
History = list[tuple[float, float, bool]]  # an evaluation episode: (predicted value, reward, terminated) per step


@dataclass
class LearningArgs:
    """What is learned. A resumed run must keep all of these."""

    exp_name: str = Path(__file__).stem  # the experiment's name, part of the run folder's
    env_id: str = "VizdoomBasic-v1"  # any ViZDoom scenario with discrete actions
    seed: int = 1  # seeds the weights, the envs, exploration and the replay
    num_envs: int = 8  # games played at once; changes neither the updates per step nor any period
    double: bool = True  # the online network chooses the target's action; without this it is plain DQN
    network: Literal["sequential", "inception", "dueling"] = "sequential"  # see QNetwork
    exploration: Literal["egreedy", "softmax", "shifted-multinomial"] = "egreedy"  # see explore()
    start_e: float = 1.0  # egreedy's epsilon at step 0
    end_e: float = 0.05  # epsilon after its decay
    exploration_fraction: float = 0.3  # share of the run's steps that the decay takes
    temperature: float = 10.0  # softmax's, in points of score
    reward_scale: float = 0.01  # multiplies the rewards that are learned from, not the scores
    buffer_size: int = 100_000  # steps kept in the replay
    learning_starts: int = 1000  # steps of random play before the first update
    train_frequency: int = 4  # steps between updates
    batch_size: int = 32  # transitions per update
    gamma: float = 0.99  # discount per step
    n_step: int = 3  # steps of real reward in each target
    target_network_frequency: int = 500  # steps between updates of the target network
    tau: float = 1.0  # how far each moves it toward the online network; 1 copies
    loss: Literal["mse", "huber"] = "mse"  # penalty on the TD error
    learning_rate: float = 2.5e-4  # Adam's step size
    adam_eps: float = 1e-5  # added to Adam's denominator
    max_grad_norm: float = 0.0  # clip the gradient to this norm; 0: no clipping
    prioritized_replay: bool = False  # draw transitions by TD error, not uniformly
    prioritized_replay_alpha: float = 0.6  # a transition's chance goes with its priority to this power
    prioritized_replay_beta: float = 0.4  # strength of the importance weights at step 0; it rises to 1 over the run
    prioritized_replay_eps: float = 1e-6  # added to each priority, so that none is 0
    load_model: str | None = None  # start from the weights in this file
    eval_only: bool = False  # score the weights of --load-model, without training

    @property
    def obs_shape(self) -> tuple[int, int, int]:
        return 4, 60, 80


@dataclass
class Args(LearningArgs):
    total_timesteps: int = 30_000  # steps to train for; raise it to extend a run
    run_dir: str | None = None  # folder to write to, or to resume from; None: a new one in runs/
    log_frequency: int = 100  # steps between points on the loss curves
    checkpoint_frequency: int = 50_000  # steps between checkpoints
    eval_frequency: int | None = None  # steps between tenth-size evaluations; None: a fifth of the run; 0: final only
    eval_episodes: int | None = None  # episodes in the final evaluation; None: what the run can afford, 1 to 100
    eval_epsilon: float = 0.0  # chance of a random action in evaluation, which is otherwise greedy
    eval_max_steps: int = 27_000  # steps after which an evaluation episode is cut off, if the scenario has not done so
    capture_video: bool = False  # write the final evaluation's first episode to video.mp4
    save_model: bool = False  # write model.pt under CleanRL's name too, {exp_name}.cleanrl_model
    track: bool = False  # log to Weights & Biases as well
    wandb_project_name: str = "cleanRL"  # the project there
    wandb_entity: str | None = None  # the team there
    cuda: bool = True  # use a GPU if there is one
    torch_deterministic: bool = True  # use only cuDNN's repeatable algorithms
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of the hidden layers; auto: bf16 on CPUs that have it
    compile: bool = True  # CUDA graphs on a GPU, torch.compile on a CPU; turn it off to debug


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")


def check_ranges(args: Args, names: str, low: float, high: float = 2**62) -> None:
    for name in names.split():
        if (value := getattr(args, name)) is not None and not low <= value <= high:
            allowed = f"between {low} and {high}" if value > high or high < 2**62 else f"at least {low}"
            fail(f"--{name.replace('_', '-')} must be {allowed}, not {value}")


def check_run(args: Args) -> None:
    check_ranges(args, "total_timesteps buffer_size train_frequency target_network_frequency", 1)
    check_ranges(args, "log_frequency checkpoint_frequency", 1)
    check_ranges(args, "batch_size n_step eval_episodes", 1, 65535)
    check_ranges(args, "seed learning_starts exploration_fraction max_grad_norm eval_frequency", 0)
    check_ranges(args, "gamma start_e end_e eval_epsilon", 0, 1)
    check_ranges(args, "learning_rate adam_eps", 1e-30)
    check_ranges(args, "tau", 1e-30, 1)
    if args.eval_only and not args.load_model:
        fail("--eval-only needs --load-model")
    if Path(args.exp_name).name != args.exp_name:
        fail(f"--exp-name must be a name, not the path {args.exp_name!r}")
    if args.track and not find_spec("wandb"):
        fail("--track needs the track extra: pip install wandb")
    if args.capture_video and not (find_spec("imageio") and find_spec("imageio_ffmpeg")):
        fail("--capture-video needs the video extra: pip install imageio imageio-ffmpeg")
    try:
        gym.spec(args.env_id)
        make_replay(args)  # takes no memory until it is filled
    except gym.error.Error as error:
        fail(f"--env-id {args.env_id!r}: {error}")
    except ValueError as error:
        fail(f"--buffer-size {args.buffer_size}: the replay's {error}")


def check_scenario(env_id: str) -> None:
    if os.name != "posix":
        fail("this script needs Linux or macOS; on Windows, use WSL")
    if not (find_spec("vizdoom") and find_spec("psutil")):
        fail("this script needs the vizdoom extra: pip install vizdoom psutil")
    vizdoom = import_module("vizdoom")
    import_module("vizdoom.gymnasium_wrapper")  # registers the scenarios
    try:
        if "vizdoom" not in str(gym.spec(env_id).entry_point):
            fail(f"--env-id {env_id!r} is not a ViZDoom scenario, such as VizdoomBasic-v1")
        with start_engine(env_id) as env:
            if not isinstance(env.action_space, gym.spaces.Discrete):
                fail(f"--env-id {env_id!r} must have discrete actions, not {env.action_space}")
    except (gym.error.Error, vizdoom.FileDoesNotExistException) as error:
        fail(f"--env-id {env_id!r}: {error}")


def check(args: Args) -> None:
    """Refuse bad flags before any work starts."""
    check_ranges(args, "num_envs", 1, 64)
    check_ranges(args, "eval_max_steps", 1)
    check_ranges(args, "temperature reward_scale", 1e-30)
    check_ranges(args, "prioritized_replay_alpha prioritized_replay_beta", 0, 1)
    check_ranges(args, "prioritized_replay_eps", 1e-30, 1)
    check_scenario(args.env_id)
    check_run(args)


# ---- Environment


@contextmanager
def start_engine(env_id: str, screen_resolution: str = "RES_160X120", screen_format: str = "GRAY8") -> Iterator[Any]:
    """ViZDoom's env. Its engine is another process, which must outlast a Ctrl-C and must not outlast this one."""
    import psutil

    options: dict[str, Any] = {f"{name}_buffer_enabled": False for name in ("audio", "automap", "depth", "labels")}
    options |= {"screen_resolution": screen_resolution, "screen_format": screen_format, "doom_config_path": os.devnull}
    env: Any = gym.make(f"vizdoom.gymnasium_wrapper:{env_id}", disable_env_checker=True, **options).unwrapped
    with ExitStack() as cleanup, ExitStack() as launch:
        cleanup.callback(env.close)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])  # children inherit this
        launch.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        # It leaves a folder where it starts. Other threads, such as TensorBoard's, must use absolute paths meanwhile.
        launch.enter_context(chdir(launch.enter_context(tempfile.TemporaryDirectory())))
        others = set(psutil.Process().children())
        env.reset(seed=0)
        (engine,) = (child for child in set(psutil.Process().children()) - others if child.name() == "vizdoom")
        # If this process is killed, the guard's input ends, and it removes the engine and their shared memory.
        guard = ["sh", "-c", 'read done || { kill -9 "$0"; rm -f /dev/shm/ViZDoom*"$1"; }', str(engine.pid)]
        guard.append(dict(pairwise(engine.cmdline()))["+viz_instance_id"])
        process = subprocess.Popen(guard, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
        cleanup.callback(process.communicate, b"\n")
        launch.close()
        yield env


def shrink(screen: np.ndarray) -> np.ndarray:
    """A grey screen (120, 160, 1) to a frame (60, 80), by the mean of each 2x2 pixels."""
    rows = screen[::2, :, 0].astype(np.uint16) + screen[1::2, :, 0]
    return ((rows[:, ::2] + rows[:, 1::2]) // 4).astype(np.uint8)


class Doom:
    """A game in progress. It keeps the time limit itself, as at ViZDoom's there is no last frame to bootstrap from."""

    def __init__(self, env: Any, seed: int) -> None:
        self.env, self.max_tics = env, env.game.get_episode_timeout() or math.inf
        env.game.set_episode_timeout(0)
        self.reset(seed)

    @property
    def action(self) -> int:
        return self.actions[-1] if self.actions else 0

    def reset(self, seed: int) -> None:
        self.seed, self.actions, self.score = seed, list[int](), 0.0
        self.reward, self.terminated, self.over = 0.0, False, False
        self.obs = np.zeros((4, 60, 80), np.uint8)
        self.see(self.env.reset(seed=seed)[0])

    def step(self, action: int) -> None:
        tics_left = self.max_tics - TICS * len(self.actions)
        self.env.frame_skip = min(TICS, tics_left)
        observation, self.reward, self.terminated, _, _ = self.env.step(action)
        self.score, self.over = self.score + self.reward, self.terminated or tics_left <= TICS
        self.actions.append(action)
        self.see(observation)

    def see(self, observation: dict[str, np.ndarray]) -> None:
        """Each of the scenario's variables, such as health, is painted over two of the top rows as a grey level."""
        frame = shrink(observation["screen"])
        levels = np.repeat(2 * observation.get("gamevariables", np.empty(0)), 2)[: len(frame) // 2]
        frame[: len(levels)] = levels.clip(0, 255)[:, None]
        self.obs = np.concatenate([self.obs[1:], frame[None]])


def remember(replay: ReplayBuffer, games: list[Doom], reward_scale: float) -> None:
    rows = [
        (game.obs[-1], game.action, game.reward * reward_scale, game.terminated, not game.actions) for game in games
    ]
    replay.add(*zip(*rows, strict=True))


# ---- Network and loss


def he_initialise(layers: nn.Module) -> None:
    """With PyTorch's smaller default weights, little of the picture gets through."""
    for weight in (parameter for parameter in layers.parameters() if parameter.ndim > 1):
        nn.init.kaiming_normal_(weight)


class Sequential(nn.Sequential):
    """Five 3x3 convolutions and a dense layer, to 512 features."""

    def __init__(self) -> None:
        super().__init__()
        for (inputs, outputs), stride in zip(pairwise([4, 16, 32, 64, 128, 256]), [2, 2, 2, 1, 1], strict=True):
            self.extend([nn.Conv2d(inputs, outputs, 3, stride), nn.ReLU(inplace=True)])
        self.extend([nn.Flatten(), nn.Linear(2560, 512), nn.ReLU(inplace=True)])
        he_initialise(self)


class Inception(nn.Module):
    """Three branches of 16 channels that keep the frame's size, averaged over patches to 3,360 features."""

    def __init__(self) -> None:
        super().__init__()
        self.near, self.far = (
            nn.Sequential(nn.Conv2d(4, 16, 1), nn.ReLU(inplace=True), nn.Conv2d(16, 16, size, padding=size // 2))
            for size in (3, 5)
        )
        self.after_max = nn.Conv2d(4, 16, 1)
        he_initialise(self)

    def forward(self, x: Tensor) -> Tensor:
        brightest = F.pad(x, (1, 1, 1, 1))  # a 3x3 max-pool, which PyTorch's own does slowly on four channels
        brightest = brightest[:, :, :-2].maximum(brightest[:, :, 1:-1]).maximum(brightest[:, :, 2:])
        brightest = brightest[..., :-2].maximum(brightest[..., 1:-1]).maximum(brightest[..., 2:])
        x, brightest = 8 * (x - 0.25), 8 * (brightest - 0.25)  # Doom is dark, and averaging takes more contrast away
        branches = self.near(x), self.far(x), self.after_max(brightest)
        patches = torch.cat([F.avg_pool2d(branch.relu_(), 7, 8) for branch in branches], 1).float()  # (B, 48, 7, 10)
        return (patches - patches.mean(3, keepdim=True)).flatten(1)  # what stands out from its row; the rest is scenery


class QNetwork(nn.Module):
    """uint8 frames (B, 4, 60, 80) to action values (B, actions). Dueling reads Sequential as two streams of 256."""

    def __init__(self, args: Args, num_actions: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype = dtype  # of the hidden layers' arithmetic; the weights and the output stay float32
        self.dueling = args.network == "dueling"
        self.hidden = Inception() if args.network == "inception" else Sequential()
        self.actions = nn.Linear({"sequential": 512, "inception": 3360, "dueling": 256}[args.network], num_actions)
        if self.dueling:
            self.value = nn.Linear(256, 1)

    def forward(self, obs: Tensor) -> Tensor:
        x = obs.contiguous(memory_format=torch.channels_last).to(self.dtype) / 255
        with torch.autocast(x.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False):
            x = self.hidden(x).float()
        if not self.dueling:
            return self.actions(x)
        value, advantages = self.value(x[:, :256]), self.actions(x[:, 256:])  # (B, 1), (B, actions)
        return value + advantages - advantages.mean(1, keepdim=True)

    def round_weights(self) -> None:
        """For a copy that does not learn: keep hidden weights in `dtype`, which saves casting them in every pass."""
        self.hidden.to(self.dtype)


def td_loss(q_network: QNetwork, target_network: QNetwork, batch: Batch[Tensor], args: Args) -> tuple[Tensor, ...]:
    """The loss, the values of the sampled actions, and the sizes of their TD errors.

    On a GPU this is recorded once and replayed, so Python numbers and branches in it are frozen and .item() fails.
    Keep a value that changes in a tensor, and change it in place. --no-compile runs it as ordinary PyTorch.
    """
    with torch.no_grad():
        next_q = target_network(batch.next_obs)  # (B, actions)
        next_actions = (q_network(batch.next_obs) if args.double else next_q).argmax(1, keepdim=True)  # (B, 1)
        next_values = next_q.gather(1, next_actions).squeeze(1)  # (B,)
        td_target = batch.returns + batch.discounts * next_values  # (B,); discounts is gamma^n, or 0 at an end
    q_values = q_network(batch.obs).gather(1, batch.actions[:, None]).squeeze(1)  # (B,)
    penalty = F.huber_loss if args.loss == "huber" else F.mse_loss
    loss = (batch.weights * penalty(q_values, td_target, reduction="none")).mean()
    return loss, q_values.detach(), (td_target - q_values.detach()).abs()


# ---- Exploration


def softmax(q_values: np.ndarray, temperature: float) -> np.ndarray:
    weights = np.exp((q_values - q_values.max()) / temperature)
    return weights / weights.sum()


def shifted_multinomial(q_values: np.ndarray, usual_minimum: float) -> np.ndarray:
    """Chances in proportion to the values' heights above a floor, or equal ones if all lie on it."""
    heights = q_values - min(usual_minimum, q_values.min())
    return heights / heights.sum() if heights.any() else np.full(len(heights), 1 / len(heights))


def explore(agent: "Agent", q_values: np.ndarray) -> np.ndarray:
    """Training's choice of an action for each row of values."""
    args, actions = agent.args, []
    if args.exploration == "egreedy":
        return epsilon_greedy(q_values, epsilon(agent), agent.rng)
    require_finite([torch.from_numpy(q_values)], agent.step)
    for row in q_values.astype(np.float64):
        if args.exploration == "softmax":
            chances = softmax(row / args.reward_scale, args.temperature)
        else:
            agent.usual_minimum = 0.95 * agent.usual_minimum + 0.05 * float(row.min())
            chances = shifted_multinomial(row, agent.usual_minimum)
        actions.append(agent.rng.choice(len(row), p=chances))
    return np.array(actions)


def epsilon(agent: "Agent") -> float:
    args, decay_steps = agent.args, agent.args.exploration_fraction * agent.schedule_steps
    scheduled = float(np.interp(agent.step, [0, decay_steps], [args.start_e, args.end_e]))
    return scheduled if args.exploration == "egreedy" else 0.0


def epsilon_greedy(q_values: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    num_envs, num_actions = q_values.shape
    return np.where(rng.random(num_envs) < epsilon, rng.integers(num_actions, size=num_envs), q_values.argmax(1))


# ---- Agent


class Agent:
    """The networks and the optimizer, and the two things done with them: acting and learning."""

    checkpointed = ("step", "schedule_steps", "usual_minimum")  # plain values that a resumed run gets back

    def __init__(self, args: Args) -> None:
        torch.manual_seed(args.seed)
        self.args, self.rng = args, np.random.default_rng(args.seed)
        self.step, self.schedule_steps = 0, args.total_timesteps
        self.usual_minimum = 0.0  # a moving average of the lowest action value, for the shifted multinomial
        self.device, self.dtype = choose_hardware(args)
        with gym.make(f"vizdoom.gymnasium_wrapper:{args.env_id}", screen_format="GRAY8") as env:  # starts no engine
            self.num_actions = gym.spaces.flatdim(env.action_space)
        self.q_network = QNetwork(args, self.num_actions, self.dtype)
        self.q_network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.target_network = copy.deepcopy(self.q_network).requires_grad_(False)
        if args.tau == 1:  # small moves would be lost to rounding
            self.target_network.round_weights()
        self.td_loss = td_loss
        self.stats: dict[str, Tensor] = {}  # of the last update, left on the device
        self.new_errors: list[tuple[Tensor, Tensor]] = []  # ids and TD errors that the replay has yet to get
        graphed = args.compile and self.device.type == "cuda"
        options: dict[str, Any] = {"eps": args.adam_eps, "fused": True, "capturable": graphed}
        self.optimizer = torch.optim.Adam(self.q_network.parameters(), args.learning_rate, **options)
        self.fast_q_values = CudaGraph(self.q_values) if graphed else self.q_values
        self.fast_update = CudaGraph(self.update) if graphed else self.update

    @torch.no_grad()
    def q_values(self, obs: Tensor) -> Tensor:
        return self.q_network(obs.to(self.device, non_blocking=True))

    def act(self, games: list[Doom]) -> np.ndarray:
        if self.step < self.args.learning_starts:
            return self.rng.integers(self.num_actions, size=len(games))
        obs = torch.from_numpy(np.array([game.obs for game in games]))
        actions, playing = np.zeros(len(games), int), [not game.over for game in games]
        actions[playing] = explore(self, self.fast_q_values(obs).cpu().numpy()[playing])
        return actions

    def decide(self, obs: np.ndarray, rng: np.random.Generator) -> list[tuple[int, float]]:
        """Evaluation's actions after one look at the screen, each with its state's predicted value."""
        q_values = self.q_values(torch.from_numpy(obs[None])).cpu().numpy()
        return [(epsilon_greedy(q_values, self.args.eval_epsilon, rng).item(), q_values.max().item())]

    def update(self, *tensors: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """One gradient step on a batch. It reads nothing back from the device."""
        batch = Batch(*(tensor.to(self.device, non_blocking=True) for tensor in tensors))
        self.optimizer.zero_grad()
        loss, q_values, td_errors = self.td_loss(self.q_network, self.target_network, batch, self.args)
        loss.backward()
        stats = {"losses/td_loss": loss.detach(), "losses/q_values": q_values.mean()}
        if self.args.max_grad_norm:
            stats["losses/grad_norm"] = nn.utils.clip_grad_norm_(self.q_network.parameters(), self.args.max_grad_norm)
        self.optimizer.step()
        return stats, td_errors

    def learn(self, replay: ReplayBuffer) -> None:
        batch = empty_batch(self.args, self.device)
        beta = np.interp(self.step, [0, self.schedule_steps], [self.args.prioritized_replay_beta, 1])
        replay.sample(self.args.batch_size, float(beta), out=Batch(*(tensor.numpy() for tensor in batch)))
        stats, td_errors = self.fast_update(*batch)
        self.stats = stats | {"charts/beta": torch.tensor(beta)}
        self.new_errors.append((batch.ids, td_errors.to("cpu", non_blocking=True)))

    def update_priorities(self, replay: ReplayBuffer) -> None:
        """Called after acting, which has already waited for the GPU, so that the wait here costs nothing."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        for ids, td_errors in self.new_errors:
            require_finite([td_errors], self.step)
            replay.update_priorities(ids.numpy(), td_errors.numpy() + self.args.prioritized_replay_eps)
        self.new_errors.clear()

    @torch.no_grad()
    def update_target(self) -> None:
        for target, online in zip(self.target_network.parameters(), self.q_network.parameters(), strict=True):
            target.copy_(target.float().lerp(online, self.args.tau))


def make_replay(args: Args) -> ReplayBuffer:
    stack, *frame_shape = args.obs_shape
    options: dict[str, Any] = {"n_step": args.n_step, "gamma": args.gamma, "seed": args.seed}
    options["alpha"] = args.prioritized_replay_alpha if args.prioritized_replay else 0
    return ReplayBuffer(args.buffer_size, frame_shape, stack=stack, num_envs=args.num_envs, **options)


def require_finite(tensors: Iterable[Tensor], step: int) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        fail(f"the loss is not finite at step {step}; the last checkpoint is kept")


# ---- Speed: nothing here changes the algorithm


def choose_hardware(args: Args) -> tuple[torch.device, torch.dtype]:
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.benchmark = not args.torch_deterministic
    torch.set_flush_denormal(True)  # idle units' Adam moments decay into these tiny numbers, which CPUs are slow on
    if platform.libc_ver()[0] == "glibc":  # keep freed memory, or each update pays page faults to get it back
        for option, size in (-1, 2**29), (-3, 2**25):  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(option, size)
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    bf16 = args.precision == "bf16" or (args.precision == "auto" and native)
    return device, torch.bfloat16 if bf16 else torch.float32


def empty_batch(args: Args, device: torch.device) -> Batch[Tensor]:
    """Pinned for a GPU. PyTorch rotates pinned blocks: it reuses one only after the upload from it has finished."""
    empty = partial(torch.empty, args.batch_size, pin_memory=device.type == "cuda")
    obs, next_obs = (empty(*args.obs_shape, dtype=torch.uint8, memory_format=torch.channels_last) for _ in range(2))
    actions, ids = empty(dtype=torch.int64), empty(dtype=torch.int64)
    return Batch(obs, next_obs, actions, returns=empty(), discounts=empty(), weights=empty(), ids=ids)


def compile_loss(agent: Agent) -> None:
    """For the CPU. A trial run on a blank batch, which changes no weight, does the compiling now."""
    print("Compiling the loss; the first time takes up to a minute.", file=sys.stderr)
    compiled = torch.compile(td_loss, dynamic=False)
    batch = Batch(*(tensor.zero_() for tensor in empty_batch(agent.args, agent.device)))
    try:
        compiled(agent.q_network, agent.target_network, batch, agent.args)[0].backward()
        agent.td_loss = compiled
    except RuntimeError as error:
        print(f"Training without torch.compile: {str(error).splitlines()[0]}", file=sys.stderr)


class CudaGraph:
    """Calls a function of host tensors three times as it is, then records it and from there on replays it.

    Every call does its work exactly once. A replay overwrites the tensors that the one before it returned.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.calls = function, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        warnings.filterwarnings("ignore", ".*capturable=True")  # the optimizer's, about those first three calls

    def __call__(self, *tensors: Tensor) -> Any:
        self.calls += 1
        if self.calls == 1:
            self.inputs = [torch.empty_like(tensor, device="cuda") for tensor in tensors]
        for destination, tensor in zip(self.inputs, tensors, strict=True):
            destination.copy_(tensor.pin_memory(), non_blocking=True)
        if self.calls <= 3:  # libraries set themselves up on first use, which cannot be recorded
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.output = self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return self.output
        if self.calls == 4:
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.output = self.function(*self.inputs)
        self.graph.replay()
        return self.output


# ---- The run's folder


def write_file(path: Path, content: bytes) -> None:
    """Whole or not at all, even if the process is killed or the disk is full."""
    with open(partial_path := path.with_name(f"{path.name}.partial"), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial_path.replace(path)


def write_tensors(path: Path, state: dict[str, Any]) -> None:
    torch.save(state, content := io.BytesIO())
    write_file(path, content.getvalue())


def read_file(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            return dict(json.load(file) if path.suffix == ".json" else torch.load(file, "cpu", weights_only=True))
        except Exception:
            fail(f"{str(path)!r} is damaged, or holds more than plain tensors and values")


def load_model(agent: Agent, path: str) -> None:
    try:
        for network in agent.q_network, agent.target_network:
            network.load_state_dict(read_file(Path(path)))
    except RuntimeError as error:
        fail(f"--load-model {path!r} is for another game or network: {str(error).splitlines()[1].strip()}")


class Run(ExitStack):
    """The folder with a run's settings, curves and checkpoint, held by one process at a time."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent, self.args = agent, (args := agent.args)
        name = f"{args.env_id.replace('/', '_')}__{args.exp_name}__{args.seed}__{int(time.time())}"
        self.folder = Path(args.run_dir or f"runs/{name}")
        self.signals: list[int] = []
        self.scores: deque[float] = deque(maxlen=20)

    def claim(self) -> bool:
        """Lock the folder and restore its checkpoint, if any. Returns whether there is work left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
        except filelock.Timeout:
            fail(f"--run-dir {str(self.folder)!r} is in use by another process")
        now = json.loads(json.dumps({field.name: getattr(self.args, field.name) for field in fields(LearningArgs)}))
        if (config := self.folder / "config.json").exists():
            before = read_file(config).get("args", {})
            if changed := [f"--{k.replace('_', '-')} was {before.get(k)!r}" for k in now if before.get(k) != now[k]]:
                fail(f"the run in {str(self.folder)!r} has other settings: {', '.join(changed)}")
        elif any(self.folder.glob("*.p[ty]")):
            fail(f"--run-dir {str(self.folder)!r} holds scripts or models, and no run")
        if not (self.folder / "checkpoint.pt").exists():
            return True
        self.restore(read_file(self.folder / "checkpoint.pt"))
        report = self.folder / "evaluation.json"
        evaluated = report.exists() and read_file(report).get("step") == self.agent.step
        return self.agent.step < self.args.total_timesteps or not evaluated

    def start(self) -> None:
        agent, args = self.agent, self.args
        for number in signal.SIGINT, signal.SIGTERM:  # only noted here; the loop stops after a whole step
            self.callback(signal.signal, number, signal.signal(number, lambda got, _: self.signals.append(got)))
        versions = {name: version(name) for name in ("onefile-dqn", "torch", "numpy", "gymnasium", SIMULATOR)}
        config = {"args": asdict(args), "schedule_steps": agent.schedule_steps, "versions": versions}
        config |= {"device": str(agent.device), "dtype": str(agent.dtype)}
        write_file(self.folder / "config.json", json.dumps(config, indent=2).encode())
        write_file(self.folder / Path(__file__).name, Path(__file__).read_bytes())
        if args.track:
            import wandb

            options: dict[str, Any] = {"project": args.wandb_project_name, "entity": args.wandb_entity}
            options |= {"id": uuid.uuid5(uuid.NAMESPACE_URL, self.folder.resolve().as_uri()).hex, "resume": "allow"}
            options |= {"name": self.folder.name, "dir": self.folder, "sync_tensorboard": True}
            self.enter_context(wandb.init(**options)).config.update(asdict(args), allow_val_change=True)
        if agent.step:  # TensorBoard orders event files by the second in which they began, so wait for a new one
            time.sleep(1 - time.time() % 1)
        self.writer = self.enter_context(SummaryWriter(self.folder.resolve(), purge_step=agent.step + 1))
        rows = "".join(f"\n|{name}|`` {value} ``|" for name, value in asdict(args).items())
        self.writer.add_text("hyperparameters", f"|param|value|\n|-|-|{rows}", agent.step)
        print(f"Writing to {self.folder}, on {config['device']} in {config['dtype']}", file=sys.stderr)

    def start_clock(self) -> None:
        self.first_step, self.start_time = self.agent.step, time.perf_counter()
        options = {"unit": "step", "mininterval": 0.5 if sys.stderr.isatty() else 60, "miniters": 1}
        self.bar = self.enter_context(tqdm(initial=self.first_step, total=self.args.total_timesteps, **options))

    def log(self, scalars: dict[str, Any]) -> None:
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, float(value), self.agent.step)

    def log_episode(self, score: float, length: int) -> None:
        self.scores.append(score)
        self.log({"charts/episodic_return": score, "charts/episodic_length": length})

    def log_progress(self, replay: ReplayBuffer) -> None:
        step = self.agent.step
        steps_per_second = (step - self.first_step) / (time.perf_counter() - self.start_time)
        self.log({"charts/epsilon": epsilon(self.agent), "charts/SPS": steps_per_second})
        if self.agent.stats:  # an update that clips the gradient reports its norm from before
            gradients = [p.grad for p in self.agent.q_network.parameters() if p.grad is not None]
            self.log({"losses/grad_norm": nn.utils.get_total_norm(gradients), **self.agent.stats})
        require_finite(self.agent.stats.values(), step)
        now, score = replay.nbytes / 1e6, f"{np.mean(self.scores):.1f}" if self.scores else "-"
        full = now * max(replay.capacity / step, 1)
        self.bar.set_postfix_str(f"score {score}, replay {now:,.0f} MB ({full:,.0f} when full)", refresh=False)
        self.bar.update(step - self.bar.n)

    def log_evaluation(self, returns: list[float], histories: list[History], protocol: dict, **values: float) -> None:
        pairs = [pair for history in histories for pair in value_pairs(history, self.args.gamma)]
        values |= dict(zip(["predicted_value", "actual_value"], np.mean(pairs, 0), strict=True)) if pairs else {}
        self.log({f"eval/{name}": value for name, value in {"episodic_return": np.mean(returns), **values}.items()})
        report = {"step": self.agent.step, "mean_return": np.mean(returns), "returns": returns, **values}
        report |= {"episodes_cut_off": sum(not history[-1][2] for history in histories), "protocol": protocol}
        write_file(self.folder / "evaluation.json", json.dumps(report, indent=2).encode())
        tqdm.write(f"Step {self.agent.step}: mean return {np.mean(returns):.1f} over {len(returns)} episodes")

    def save(self, replay: ReplayBuffer) -> None:
        """The replay goes first, under a name of its own. Renaming checkpoint.pt into place then commits both."""
        agent = self.agent
        require_finite([*agent.stats.values(), *agent.q_network.parameters()], agent.step)
        self.writer.flush()
        replay.save(replay_path := self.folder / f"checkpoint-{agent.step}.replay")
        weights = {name: tensor.cpu().contiguous() for name, tensor in agent.q_network.state_dict().items()}
        write_tensors(self.folder / "model.pt", weights)
        if self.args.save_model:
            write_tensors(self.folder / f"{self.args.exp_name}.cleanrl_model", weights)
        state = {"version": 1, "q_network": weights, "target_network": agent.target_network.state_dict()}
        state |= {"optimizer": agent.optimizer.state_dict()["state"], "torch_rng": torch.get_rng_state()}
        state |= {"rng": agent.rng.bit_generator.state, **{name: getattr(agent, name) for name in agent.checkpointed}}
        write_tensors(self.folder / "checkpoint.pt", state)
        for path in set(self.folder.glob("checkpoint-*.replay*")) - {replay_path}:
            path.unlink()

    def restore(self, state: dict[str, Any]) -> None:
        agent = self.agent
        if state.get("version") != 1:
            fail(f"the checkpoint in {str(self.folder)!r} has format {state.get('version')}, and this script reads 1")
        agent.q_network.load_state_dict(state["q_network"])
        agent.target_network.load_state_dict(state["target_network"])
        agent.optimizer.load_state_dict(agent.optimizer.state_dict() | {"state": state["optimizer"]})
        torch.set_rng_state(state["torch_rng"])
        agent.rng.bit_generator.state = state["rng"]
        for name in agent.checkpointed:
            setattr(agent, name, state[name])

    def open_replay(self) -> ReplayBuffer:
        path = self.folder / f"checkpoint-{self.agent.step}.replay"
        try:
            return ReplayBuffer.load(path) if self.agent.step else make_replay(self.args)
        except ValueError as error:
            fail(str(error))

    def exit_if_signalled(self) -> None:
        if self.signals:
            command = shlex.join(sys.orig_argv + ([] if self.args.run_dir else ["--run-dir", str(self.folder)]))
            tqdm.write(f"Stopped at step {self.agent.step}. To go on:\n{command}", file=sys.stderr)
            raise SystemExit(128 + self.signals[0])


# ---- Evaluation


def evaluation_due(agent: Agent) -> bool:
    """The final evaluation aside."""
    args = agent.args
    period = max(args.total_timesteps // 5, 1000) if args.eval_frequency is None else args.eval_frequency
    return period > 0 and agent.step % period == 0 and agent.step < args.total_timesteps


def value_pairs(history: History, gamma: float) -> list[list[float]]:
    """Each predicted value with the discounted return that really followed it, as training defines a return.

    If the episode was cut off, states so near the cut that it hides over 1% of their return's weight are left out.
    """
    pairs, actual, hidden = [], 0.0, 0.0 if history[-1][2] else 1.0
    for predicted, reward, terminated in reversed(history):
        actual, hidden = reward + (0 if terminated else gamma * actual), gamma * hidden
        if hidden <= 0.01:
            pairs.append([predicted, actual])
    return pairs


def evaluate(agent: Agent, run: Run, video: bool = False) -> None:
    """Play a fixed number of whole episodes, one after another, so that short ones are not favoured."""
    args, returns, histories, decisions = agent.args, list[float](), list[History](), 0
    rng = np.random.default_rng([args.seed, 1])  # not training's, and the same at every evaluation
    with start_engine(args.env_id) as env:
        game = Doom(env, 0)
        longest = min(game.max_tics / TICS, args.eval_max_steps)
        count = args.eval_episodes or int(np.clip(args.total_timesteps / (5 * longest), 1, 100))
        if agent.step < args.total_timesteps and not args.eval_only:
            count = math.ceil(count / 10)
        for seed in rng.integers(2**31, size=count).tolist():
            game.reset(seed)
            plan, history = deque[tuple[int, float]](), History()
            while not game.over and len(history) < args.eval_max_steps:
                if run.signals:
                    return
                if not plan:
                    plan, decisions = deque(agent.decide(game.obs, rng)), decisions + 1
                action, value = plan.popleft()
                game.step(action)
                history.append((value, game.reward * args.reward_scale, game.terminated))
            if video and not returns:
                record_video(args, game, run.folder / "video.mp4")
            returns.append(game.score)
            histories.append(history)
    protocol = {"env_id": args.env_id, "epsilon": args.eval_epsilon, "max_steps": args.eval_max_steps}
    steps = sum(map(len, histories))
    run.log_evaluation(returns, histories, protocol, mean_steps=steps / count, mean_decisions=decisions / count)


def record_video(args: Args, game: Doom, path: Path) -> None:
    """Play an episode again from its seed and actions, in colour and with no tic skipped."""
    import imageio.v2 as imageio

    with start_engine(args.env_id, "RES_320X240", "RGB24") as env, imageio.get_writer(path, fps=35) as video:
        observation, _ = env.reset(seed=game.seed)
        for action in np.repeat(game.actions, TICS):
            video.append_data(observation["screen"])
            observation, _, over, _, _ = env.step(action)
            if over:
                break


# ---- Training


def play_and_learn(agent: Agent, run: Run, replay: ReplayBuffer) -> None:
    args = agent.args
    if args.compile and agent.device.type == "cpu":
        compile_loss(agent)
    seeds = agent.rng.integers(2**31, size=args.num_envs).tolist()
    games = [Doom(run.enter_context(start_engine(args.env_id)), seed) for seed in seeds]
    remember(replay, games, args.reward_scale)
    run.start_clock()
    while agent.step < args.total_timesteps and not run.signals:
        steps = range(agent.step + 1, min(agent.step + args.num_envs, args.total_timesteps) + 1)
        actions = agent.act(games).tolist()
        agent.update_priorities(replay)
        for agent.step in steps:  # one per env
            if agent.step > args.learning_starts:
                if agent.step % args.train_frequency == 0 and len(replay):
                    agent.learn(replay)
                if agent.step % args.target_network_frequency == 0:
                    agent.update_target()
                if evaluation_due(agent):
                    evaluate(agent, run)
            if agent.step % args.log_frequency == 0:
                run.log_progress(replay)
        for game, action in zip(games, actions, strict=True):  # while a GPU, if there is one, does those updates
            if game.over:
                game.reset(int(agent.rng.integers(2**31)))
            else:
                game.step(action)
            if game.over:
                run.log_episode(game.score, len(game.actions))
        remember(replay, games, args.reward_scale)
        if agent.step % args.checkpoint_frequency < len(steps) and agent.step < args.total_timesteps:
            agent.update_priorities(replay)
            run.save(replay)
    agent.update_priorities(replay)
    run.save(replay)


def train(args: Args) -> Path:
    """Do what is left of the run, and return its folder."""
    check(args)
    agent = Agent(args)
    with Run(agent) as run:
        if args.load_model and not (run.folder / "checkpoint.pt").exists():
            load_model(agent, args.load_model)
        if not run.claim():
            print(f"The run in {run.folder} finished at step {agent.step}. A larger --total-timesteps extends it.")
            return run.folder
        replay = run.open_replay() if not args.eval_only and agent.step < args.total_timesteps else None
        run.start()
        if replay is not None:
            play_and_learn(agent, run, replay)
        evaluate(agent, run, video=args.capture_video)
        run.exit_if_signalled()
    return run.folder


if __name__ == "__main__":
    try:
        train(tyro.cli(Args, description=__doc__))
    except OSError as error:
        fail(str(error))
