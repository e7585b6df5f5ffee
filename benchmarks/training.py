"""Training speed of every script beside Stable-Baselines3's DQN, through their real command lines.

Both sides use the same game, batch size and updates per step, a short warm-up and a constant epsilon of 0.01, and
their runs alternate. Speed is read from the timestamps in each run's TensorBoard events. Stable-Baselines3 tries
several numbers of envs on the first game of a table, and keeps its fastest for the others.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
import tyro
from common import print_system_info, print_table, require_bench_extra
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cartpole_ddqn
import double_dqn_atari
from dqn_extras import ddqn_vizdoom
from dqn_tools.console import exit_with_error

BENCHMARK_DIR = Path(__file__).resolve().parent
GPU = torch.cuda.is_available()
WARM_UP = 400
LOG_FLAGS = [] if GPU else ["--log-frequency", "100"]  # log points mark the time; a GPU needs only the default
EVAL_FLAGS = ["--eval-episodes", "1", "--eval-epsilon", "1"]  # the final evaluation is not timed
ATARI = ("dqn_atari.py", "double_dqn_atari.py", "dueling_ddqn_per_atari.py")


@dataclass
class Args:
    games: tuple[str, ...] = ("Breakout", "Pong", "Seaquest", "Qbert")  # each is run as {game}NoFrameskip-v4
    scenarios: tuple[str, ...] = ("Basic", "HealthGathering")  # as Vizdoom{name}-v1, for ViZDoom agents in --scripts
    scripts: tuple[str, ...] = (
        *ATARI,
        "dqn_atari.py --precision fp32",
        "cartpole_ddqn.py",
    )  # each may have flags of its own, in quotes
    rounds: int = 1  # runs of each script on each game; CartPole gets three times as many
    steps: int = 60_000 if GPU else 3000  # timed per run; CartPole gets 10,000
    baseline_steps: int | None = 3000 if GPU else None  # timed per run of the baseline; None: half of --steps
    batch_size: int = 32  # for both sides, on Atari and ViZDoom
    sb3_flags: tuple[str, ...] = (
        f"--num-envs {'32 --subprocesses' if GPU else 1}",
        "--num-envs 8",
        "--num-envs 8 --subprocesses",
    )  # the configurations of Stable-Baselines3 to try, on Atari and ViZDoom; write --sb3-flags="--num-envs 8"
    cleanrl: Path | None = None  # a script of CleanRL's, such as its rainbow_atari.py, as the baseline instead


class Timing(NamedTuple):
    steps_per_second: float
    start_up: float  # seconds from launch to the first log point that is 100 steps past the warm-up
    gigabytes: float


def get_script_flags(command: str) -> list[str]:
    return LOG_FLAGS if "minimal" in command.partition(" ")[0] else LOG_FLAGS + EVAL_FLAGS


def time_run(command: str, flags: list[str], steps: int, **variables: str) -> Timing:
    path, *own_flags = shlex.split(command)
    argv = [
        sys.executable,
        BENCHMARK_DIR / path if path == "sb3_dqn.py" else BENCHMARK_DIR.parent / path,
        *flags,
        *own_flags,
    ]
    argv += f"--start-e 0.01 --end-e 0.01 --learning-starts {WARM_UP} --total-timesteps {WARM_UP + 300 + steps}".split()
    with tempfile.TemporaryDirectory() as run_dir, tempfile.TemporaryFile("w+") as output:
        launch_time = time.time()
        peak = 0
        process = psutil.Popen(argv, cwd=run_dir, env=os.environ | variables, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.1)
        if process.returncode:
            output.seek(0)
            exit_with_error(f"{command} failed:\n{output.read()}")
        (event_file,) = Path(run_dir).rglob("events.*")
        events = EventAccumulator(str(event_file)).Reload().Scalars("charts/SPS")
    first, *steady = (event for event in events if event.step >= WARM_UP + 100)  # a GPU compiles before `first`
    speed = (steady[-1].step - steady[0].step) / (steady[-1].wall_time - steady[0].wall_time)
    print(f"{command} on {flags[1]}: {speed:,.0f} steps per second", file=sys.stderr, flush=True)
    return Timing(speed, first.wall_time - launch_time, peak / 1e9)


def compare_throughput(
    scripts: list[str], baselines: list[str], env_ids: list[str], flags: list[str], rounds: int, steps: tuple[int, int]
) -> None:
    timings: dict[str, dict[str, list[Timing]]] = {}
    for env_id in env_ids * rounds:
        for command in [*baselines, *scripts]:
            if command in baselines:
                timing = time_run(command, ["--env-id", env_id, *flags], steps[1])
            else:
                timing = time_run(command, ["--env-id", env_id, *flags, *get_script_flags(command)], steps[0])
            timings.setdefault(command, {}).setdefault(env_id, []).append(timing)
        baselines = [max(baselines, key=lambda baseline: timings[baseline][env_id][-1].steps_per_second)]

    names = [re.sub(r"^Vizdoom|(NoFrameskip)?-v\d$", "", env_id) for env_id in env_ids]
    rows = [["Steps per second", *names, "ratio (range)", "start-up, s", "peak GB"]]
    baseline_speeds = np.array(list(timings[baselines[0]].values()))[..., 0]
    for command in [*scripts, *baselines]:
        speeds, start_ups, gigabytes = np.array(list(timings[command].values())).transpose(2, 0, 1)  # (games, rounds)
        ratios = speeds / baseline_speeds
        cells = [f"{np.median(ratios):.2f} ({ratios.min():.2f}-{ratios.max():.2f})", f"{np.median(start_ups):.1f}"]
        name = command.split(" --hidden-sizes")[0].replace("sb3_dqn.py", "Stable-Baselines3")
        rows.append([name, *(f"{speed:,.0f}" for speed in np.median(speeds, 1)), *cells, f"{gigabytes.max():.2f}"])
    print_table(rows)


def main(args: Args) -> None:
    require_bench_extra()
    min_steps = 4000 if GPU else 800
    if args.rounds < 1 or args.steps < min_steps or not (args.games and args.scenarios):
        exit_with_error(f"expected --rounds >= 1, --steps >= {min_steps}, and non-empty --games and --scenarios")
    env_ids = [f"{game}NoFrameskip-v4" for game in args.games]
    for env_id in env_ids:
        double_dqn_atari.check(double_dqn_atari.Args(env_id=env_id, batch_size=args.batch_size))
    for command in args.scripts:
        if not (BENCHMARK_DIR.parent / command.partition(" ")[0]).is_file():
            exit_with_error(f"--scripts: {command!r} does not start with a script in {BENCHMARK_DIR.parent}")
    doom = [command for command in args.scripts if "vizdoom" in command.partition(" ")[0]]
    scenario_ids = [f"Vizdoom{name}-v1" for name in args.scenarios]
    for env_id in scenario_ids if doom else []:
        ddqn_vizdoom.check_scenario(env_id)
    print_system_info("torch", "stable-baselines3", "ale-py")

    cartpole = [command for command in args.scripts if command.startswith("cartpole")]
    atari = [command for command in args.scripts if command not in doom + cartpole]
    baselines = [f"sb3_dqn.py {flags}" for flags in args.sb3_flags]
    if args.cleanrl:  # its speed does not depend on the buffer's size, and a million stacks would take 56 GB
        baselines = [shlex.join([str(args.cleanrl.resolve()), "--buffer-size", "100000"])]
    steps = args.steps, args.baseline_steps or args.steps // 2
    for scripts, ids in (atari, env_ids), (doom, scenario_ids):
        if scripts:
            compare_throughput(scripts, baselines, ids, ["--batch-size", str(args.batch_size)], args.rounds, steps)
    if cartpole:
        defaults = cartpole_ddqn.Args()
        workload = f"--hidden-sizes {' '.join(map(str, defaults.hidden_sizes))} --batch-size {defaults.batch_size}"
        workload += f" --train-frequency {defaults.train_frequency}"
        workload += f" --target-network-frequency {defaults.target_network_frequency}"
        baselines = [f"sb3_dqn.py --num-envs {count} {workload}" for count in (1, 8)]
        compare_throughput(cartpole, baselines, [defaults.env_id], [], 3 * args.rounds, (10_000, 5000))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
