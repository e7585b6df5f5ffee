"""Predicts ViZDoom's next frame from four frames and an action (after Oh et al., 2015; arXiv 1507.08750).

`Predictor` encodes the frames, concatenates the action to that code and decodes a frame. The autoencoder minimizes the
squared error. The GAN adds an adversarial loss. The VAE adds a latent that depends on the true next frame in training.
The data comes from a random policy, and the test errors from other episodes. It requires the vizdoom extra.

    python extras/next_frame_vizdoom.py --model vae
"""

import ctypes
import json
import math
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import asdict
from functools import cache
from importlib import import_module
from itertools import islice, pairwise
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import gymnasium as gym
import joblib
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from numpy.random import Generator, default_rng
from PIL import Image, ImageDraw
from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm, trange

from dqn_replay import ReplayBuffer

FrameCount = Annotated[int, Field(ge=10, le=1_000_000)]
THREAD_COUNT = min(torch.get_num_threads(), joblib.cpu_count())  # honors OMP_NUM_THREADS, affinity and CPU quotas
VALIDATION = ConfigDict(allow_inf_nan=False, extra="forbid", validate_assignment=True)


@dataclass(config=VALIDATION)
class Args:
    model: Literal["autoencoder", "gan", "vae"] = "autoencoder"  # selects the loss that is added to the squared error
    env_id: str = "VizdoomBasic-v1"  # any ViZDoom scenario with discrete actions
    seed: Annotated[NonNegativeInt, Field(le=2**62)] = 1  # seeds the weights, the episodes and the replay buffer
    train_frames: FrameCount = 30_000  # size of the training set
    test_frames: FrameCount = 2000  # size of the test set, from other episodes
    updates: PositiveInt = 3000  # gradient steps
    batch_size: Annotated[int, Field(ge=1, le=4096)] = 32  # transitions per gradient step
    learning_rate: PositiveFloat = 1e-3  # Adam's initial learning rate; it decays linearly to 0
    adversarial_weight: NonNegativeFloat = 3e-5  # of the GAN's adversarial loss, relative to the mean squared error
    kl_weight: NonNegativeFloat = 5e-5  # of the VAE's KL divergence in nats, relative to the mean squared error
    run_dir: str | None = None  # directory to write to; None: a new one in runs/
    cuda: bool = True  # use a CUDA GPU if available
    torch_deterministic: bool = True  # use only deterministic cuDNN algorithms
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of training; auto: bf16 where it is faster


# ---- Algorithm. Frames have shape (B, count, 60, 80) and values in [0, 1].
class Encoder(nn.Module):
    """Frames to a feature map (B, 32, 15, 20) and a code (B, code_size)."""

    def __init__(self, frame_count: int, code_size: int) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(frame_count, 32, 8, 4, 2), nn.LeakyReLU(0.2))
        self.code = nn.Sequential(
            nn.Conv2d(32, 64, 3, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(64 * 8 * 10, code_size),
            nn.LayerNorm(code_size),
            nn.LeakyReLU(0.2),
        )

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(8 * (frames.contiguous(memory_format=torch.channels_last) - 0.25))  # dark frames
        return features, self.code(features)


class Predictor(nn.Module):
    """Decodes the code and the action to a feature map, with a skip connection from the encoder's feature map.

    The output head, `painter`, gives each pixel an intensity and a gate that mixes it with the last frame's.
    """

    def __init__(self, num_actions: int, latent_size: int = 0) -> None:
        super().__init__()
        self.latent_size = latent_size
        self.encoder = Encoder(4, 256)
        self.embedding = nn.Embedding(num_actions, 32)
        self.decoder = nn.Sequential(
            nn.Linear(256 + 32 + latent_size, 256), nn.LeakyReLU(0.2), nn.Linear(256, 15 * 20 * 16), nn.LeakyReLU(0.2)
        )
        self.painter = nn.Sequential(
            nn.Conv2d(48, 64, 3, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(64, 2 * 16, 1), nn.PixelShuffle(4)
        )

    def forward(self, frames: Tensor, actions: Tensor, latent: Tensor | None = None) -> Tensor:
        """`latent` defaults to the prior's mean, which has no information about the next frame."""
        latent = frames.new_zeros(len(frames), self.latent_size) if latent is None else latent
        features, code = self.encoder(frames)
        decoded = self.decoder(torch.cat([code, self.embedding(actions), latent], 1))
        decoded = decoded.view(-1, 15, 20, 16).permute(0, 3, 1, 2)  # (B, 16, 15, 20), channels-last like the features
        intensity, gate = self.painter(torch.cat([decoded, features], 1)).float().contiguous().split(1, 1)
        return torch.lerp((intensity - 1).sigmoid(), frames[:, -1:], gate.sigmoid())  # (B, 1, 60, 80)


class TransitionEncoder(nn.Module):
    """Encodes the frames, the action and a next frame: the GAN's discriminator, or the VAE's posterior."""

    def __init__(self, num_actions: int, output_size: int) -> None:
        super().__init__()
        self.encoder = Encoder(5, 128)
        self.embedding = nn.Embedding(num_actions, 32)
        self.head = nn.Sequential(nn.Linear(128 + 32, 128), nn.LeakyReLU(0.2), nn.Linear(128, output_size))

    def forward(self, frames: Tensor, actions: Tensor, next_frame: Tensor) -> Tensor:
        _, code = self.encoder(torch.cat([frames, next_frame], 1))
        return self.head(torch.cat([code, self.embedding(actions)], 1)).float()


def compute_kl_divergence(mean: Tensor, log_variance: Tensor) -> Tensor:
    """From a standard normal prior; summed over the latents and averaged over the batch."""
    return 0.5 * (mean**2 + log_variance.exp() - log_variance - 1).sum(1).mean()


def compute_adversarial_losses(real_logits: Tensor, fake_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the predictor's non-saturating loss and the discriminator's loss."""
    return F.softplus(-fake_logits).mean(), F.softplus(-real_logits).mean() + F.softplus(fake_logits).mean()


class Model(nn.Module):
    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.args = args
        self.predictor = Predictor(num_actions, latent_size=8 if args.model == "vae" else 0)
        if args.model == "vae":
            self.posterior = TransitionEncoder(num_actions, 2 * self.predictor.latent_size)
        if args.model == "gan":
            self.discriminator = TransitionEncoder(num_actions, 1)

    def compute_losses(self, frames: Tensor, actions: Tensor, next_frame: Tensor) -> dict[str, Tensor]:
        """The loss named "discriminator" trains the discriminator, and "total" trains the other modules."""
        losses = {}
        latent = None
        if self.args.model == "vae":
            mean, log_variance = self.posterior(frames, actions, next_frame).chunk(2, 1)
            latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
            losses["kl"] = compute_kl_divergence(mean, log_variance)

        predicted = self.predictor(frames, actions, latent)
        if self.args.model == "gan":
            real_logits = self.discriminator(frames, actions, next_frame)
            fake_logits = self.discriminator(frames, actions, predicted)
            losses["adversarial"], losses["discriminator"] = compute_adversarial_losses(real_logits, fake_logits)

        losses["mse"] = F.mse_loss(predicted, next_frame)
        added = self.args.kl_weight * losses.get("kl", 0) + self.args.adversarial_weight * losses.get("adversarial", 0)
        return losses | {"total": losses["mse"] + added}

    def backward(self, losses: dict[str, Tensor]) -> None:
        if self.args.model == "gan":
            losses["discriminator"].backward(inputs=list(self.discriminator.parameters()), retain_graph=True)
            losses["total"].backward(inputs=list(self.predictor.parameters()))
        else:
            losses["total"].backward()


def fit_model(model: Model, replay: ReplayBuffer, writer: SummaryWriter) -> None:
    args = model.args
    device, dtype = configure_device(args)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.updates)
    thread_limiter = ThreadLimiter(device)

    bar = trange(1, args.updates + 1, unit="update", mininterval=0.5 if sys.stderr.isatty() else 60)
    for step in bar:
        thread_limiter.update()
        batch = replay.sample(args.batch_size)
        frames = normalize_frames(batch.obs, device)
        next_frame = normalize_frames(batch.next_obs[:, -1:], device)

        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            losses = model.compute_losses(frames, torch.from_numpy(batch.actions).to(device), next_frame)
        optimizer.zero_grad()
        model.backward(losses)
        optimizer.step()
        schedule.step()

        if step % 50 == 0 or step == args.updates:
            if not losses["total"].isfinite():
                raise RunError(f"the loss is not finite at update {step}")
            for name, loss in losses.items():
                writer.add_scalar(f"losses/{name}", loss.item(), step)
            bar.postfix = f"mse {losses['mse'].item():.5f}"


def normalize_frames(frames: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(frames).to(device) / 255


@torch.no_grad()
def predict_frames(predictor: Predictor, obs: np.ndarray, actions: Iterable[int]) -> np.ndarray:
    """uint8 stacks (B, 4, 60, 80) to uint8 frames (B, 60, 80)."""
    device = predictor.embedding.weight.device
    frames = predictor(normalize_frames(obs, device), torch.tensor(list(actions), device=device))
    return (255 * frames[:, 0]).round().byte().cpu().numpy()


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


def generate_random_steps(env: DoomEnv, rng: Generator) -> Iterator[DoomEnv]:
    """Yield `env` after each reset and step. Terminal steps are skipped, because ViZDoom renders no frame for them."""
    while True:
        env.reset(int(rng.integers(2**31)))
        yield env
        while not env.done:
            env.step(int(rng.integers(env.env.action_space.n)))
            if not env.terminated:
                yield env


def collect_frames(env: DoomEnv, rng: Generator, frame_count: int) -> ReplayBuffer:
    replay = ReplayBuffer(frame_count, (60, 80), stack=4, seed=int(rng.integers(2**31)))
    steps = islice(generate_random_steps(env, rng), frame_count)
    for _ in tqdm(steps, "Collecting frames", frame_count, leave=False, disable=None):
        replay.add(env.obs[-1:], [env.action], [0], [False], [not env.actions])
    return replay


# ---- Evaluation
def compute_test_errors(predictor: Predictor, steps: Iterable[DoomEnv], num_actions: int) -> dict[str, float]:
    """Mean squared errors of the prediction, of the other actions' predictions, and of copying the last frame."""
    errors = []
    obs = np.zeros((4, 60, 80), np.uint8)
    for env in steps:
        if env.actions:
            predictions = [*predict_frames(predictor, np.array([obs] * num_actions), range(num_actions)), obs[-1]]
            *action_errors, copy_error = np.mean((np.array(predictions) / 255 - env.obs[-1] / 255) ** 2, (1, 2))
            error = action_errors.pop(env.action)
            errors.append([error, np.mean(action_errors), copy_error])
        obs = env.obs
    return dict(zip(["mse", "wrong_action_mse", "copy_last_frame_mse"], np.mean(errors, 0).tolist(), strict=True))


def draw_table(rows: dict[str, Iterable[np.ndarray]], titles: list[str]) -> Image.Image:
    """Draw frames at three times their size, with row names and column titles."""
    image = Image.new("L", (130 + 244 * len(titles), 24 + 184 * len(rows)), "white")
    draw = ImageDraw.Draw(image)
    for column, title in enumerate(titles):
        draw.text((250 + 244 * column, 12), title, anchor="mm", font_size=15)
    for row, (name, frames) in enumerate(rows.items()):
        draw.text((122, 114 + 184 * row), name, anchor="rm", font_size=15)
        for column, frame in enumerate(frames):
            image.paste(Image.fromarray(frame.repeat(3, 0).repeat(3, 1)), (130 + 244 * column, 24 + 184 * row))
    return image


def draw_actions(predictor: Predictor, env: DoomEnv, rng: Generator, path: Path) -> None:
    """Draw each action's actual and predicted next frame from one state, which is restored by replaying its episode."""
    for _ in generate_random_steps(env, rng):
        if len(env.actions) == 6 and not env.done:
            break
    history = env.actions

    actions = range(env.env.action_space.n)
    actual = []
    for action in actions:
        env.reset(env.seed)
        for previous_action in history:
            env.step(previous_action)
        obs = env.obs
        env.step(action)
        actual.append(env.obs[-1])

    rows = {"actual": np.array(actual), "predicted": predict_frames(predictor, np.array([obs] * len(actual)), actions)}
    for name, frames in rows.copy().items():
        rows[f"{name} change"] = (128 + 3 * (frames.astype(int) - obs[-1])).clip(0, 255).astype(np.uint8)
    buttons = np.array([button.name.lower() for button in env.env.game.get_available_buttons()])
    titles = [" ".join(buttons[pressed == 1]) or "nothing" for pressed in env.env.button_map]
    draw_table(dict(rows), titles).save(path)


def draw_rollout(predictor: Predictor, env: DoomEnv, rng: Generator, path: Path) -> None:
    """After an episode's first frame, the predictor gets only the actions and its own predictions."""
    env.reset(int(rng.integers(2**31)))
    obs = env.obs
    images = []
    for step, action in enumerate(rng.integers(env.env.action_space.n, size=8).repeat(4).tolist()):
        images.append(draw_table({f"step {step}": [env.obs[-1], obs[-1]]}, ["actual", "predicted"]))
        env.step(action)
        obs = np.concatenate([obs[1:], predict_frames(predictor, obs[None], [action])])
        if env.done:
            break
    images[0].save(path, save_all=True, append_images=images[1:], duration=1000 * TICS_PER_STEP / 35, loop=0)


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


# ---- Run directory
class RunError(RuntimeError):
    """The command line shows its message without a traceback."""


@contextmanager
def add_error_context(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = " ".join(str(error).split()) or repr(error)
        raise RunError(f"{context}: {message}") from error


def check(args: Args) -> None:
    """Reject invalid arguments before any work starts."""
    for name in "config.json", "evaluation.json", "model.pt", "predictions.png", "rollout.gif":
        if args.run_dir and Path(args.run_dir, name).expanduser().exists():
            raise RunError(f"--run-dir {args.run_dir} already contains {name}")
    check_scenario(args.env_id)


def train(args: Args) -> Path:
    """Train, evaluate, draw the predictions, and return the run directory."""
    check(args)
    torch.manual_seed(args.seed)
    train_rng, test_rng = default_rng(args.seed).spawn(2)
    name = f"{args.env_id}__{Path(__file__).stem}_{args.model}__{args.seed}__{time.time_ns()}"
    directory = Path(args.run_dir or "runs/" + name.replace("/", "_").replace(":", "_")).expanduser()
    with add_error_context(f"cannot write to {directory}"):
        writer = SummaryWriter(directory.resolve(), purge_step=0)

    with writer, start_game_process(args.env_id) as game:
        print(f"Writing to {directory}", file=sys.stderr)
        env = DoomEnv(game, 0)
        num_actions = int(game.action_space.n)
        model = Model(args, num_actions)
        fit_model(model, collect_frames(env, train_rng, args.train_frames), writer)

        test_steps = islice(generate_random_steps(env, test_rng), args.test_frames)
        errors = compute_test_errors(model.predictor, test_steps, num_actions)
        weights = {name: tensor.cpu().contiguous() for name, tensor in model.predictor.state_dict().items()}
        torch.save(weights, directory / "model.pt")
        (directory / "config.json").write_text(json.dumps({"args": asdict(args)}, indent=2))
        (directory / "evaluation.json").write_text(json.dumps(errors, indent=2))

        draw_actions(model.predictor, env, test_rng, directory / "predictions.png")
        draw_rollout(model.predictor, env, test_rng, directory / "rollout.gif")

    print(", ".join(f"{name} {value:.6f}" for name, value in errors.items()))
    return directory


def main() -> None:
    try:
        train(tyro.cli(Args, description=__doc__))
    except RunError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
