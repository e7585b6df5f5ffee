"""Time dqn-compare on 100 runs of 10 million steps, and dqn-sweep on planning 500 runs.

The runs share one synthetic event file through hard links, so it is read from memory and not from the disk.

    python benchmarks/experiment_tools.py
"""

import json
import os
import struct
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tyro
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from dqn_tools.console import format_markdown_table
from dqn_tools.human_scores import SUITES
from dqn_tools.scripts import find_script
from dqn_tools.sweep import plan

SCRIPT = "double_dqn_atari"
TAGS = {  # steps between points -> the tags logged that often
    100: ["charts/epsilon", "charts/SPS", "losses/td_loss", "losses/q_values", "losses/grad_norm", "charts/beta"],
    200: ["charts/episodic_return", "charts/episodic_length"],
    100_000: ["eval/episodic_return", "eval/predicted_value", "eval/actual_value"],
}


@dataclass
class Args:
    steps: int = 10_000_000  # of each compared run; a multiple of 100,000
    env_ids: tuple[str, ...] = tuple(SUITES["atari100k"][:10])  # each has 10 compared runs and 50 planned ones


def write_events(path: Path, steps: int) -> None:
    rng, headers = np.random.default_rng(0), dict[int, bytes]()
    with open(path, "wb") as file:
        for step in range(100, steps + 1, 100):
            for tag in [tag for interval, tags in TAGS.items() if step % interval == 0 for tag in tags]:
                value = Summary.Value(tag=tag, simple_value=1000 * step / steps + 100 * rng.random())
                event = Event(wall_time=2e9 + step / 400, step=step, summary=Summary(value=[value]))
                message = event.SerializeToString()
                if len(message) not in headers:
                    length = struct.pack("<Q", len(message))
                    headers[len(message)] = length + struct.pack("<I", masked_crc32c(length))
                file.write(headers[len(message)] + message + struct.pack("<I", masked_crc32c(message)))


def write_run(run_dir: Path, flags: dict, steps: int, score: float) -> None:
    run_dir.mkdir(parents=True)
    flags = {"exp_name": SCRIPT, "total_timesteps": steps, "log_frequency": 100} | flags
    config = {"args": flags, "schedule_steps": steps, "step": steps, "device": "cpu", "dtype": "torch.float32"}
    (run_dir / "config.json").write_text(json.dumps(config | {"code": [{"file": "script.py", "from_step": 0}]}))
    (run_dir / "evaluation.json").write_text(json.dumps({"step": steps, "mean_return": score}))
    (run_dir / "script.py").write_bytes(find_script(SCRIPT).read_bytes())


def time_command(tool: str, *arguments: object) -> float:
    start_time = time.perf_counter()
    command = [sys.executable, "-P", "-m", f"dqn_tools.{tool}", *map(str, arguments)]  # -P: the installed scripts
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def time_compare(root: Path, env_ids: tuple[str, ...], steps: int) -> dict[str, float]:
    write_events(events := root / "events", steps)
    rng = np.random.default_rng(0)
    for index, (env_id, n_step, seed) in enumerate(product(env_ids, (1, 3), range(5))):
        run_dir = root / "runs" / str(index)
        write_run(run_dir, {"env_id": env_id, "n_step": n_step, "seed": seed}, steps, rng.uniform(0, 100 * n_step))
        os.link(events, run_dir / "events.out.tfevents.0")
    size = f"{steps:,} steps and {events.stat().st_size / 1e6:.0f} MB"
    return {
        "dqn-compare --help": time_command("compare", "--help"),
        f"dqn-compare, 1 run of {size}": time_command("compare", root / "runs/0", "--out", root / "one"),
        f"dqn-compare, {10 * len(env_ids)} such runs": time_command("compare", root / "runs", "--out", root / "all"),
    }


def time_sweep(root: Path, env_ids: tuple[str, ...]) -> dict[str, float]:
    grid, seeds = ("learning-rate=1e-5,3e-5,1e-4,3e-4,1e-3", "n-step=1,3"), (1, 2, 3, 4, 5)
    startup = time_command("sweep", "--help")
    start_time = time.perf_counter()
    runs = plan.plan_runs(plan.Args((SCRIPT,), env_ids, seeds, grid, root / "sweep"), [])
    plan.validate_runs([run for run in runs if run.get_status() != "finished"])
    planning = time.perf_counter() - start_time
    for run in runs:
        write_run(run.run_dir, {}, 1000, 0)
        run.save_command(run.command)
        run.save_exit_code(0)
    arguments = "--scripts", SCRIPT, "--env-ids", *env_ids, "--seeds", *seeds, "--grid", *grid, "--out", root / "sweep"
    return {
        "dqn-sweep --help": startup,
        f"dqn-sweep, {len(runs)} runs planned and their flags validated": startup + planning,
        "dqn-sweep, repeated once all have finished": time_command("sweep", *arguments),
    }


def main(args: Args) -> None:
    if args.steps < 1 or args.steps % 100_000:
        raise SystemExit("error: --steps must be a positive multiple of 100,000")
    with TemporaryDirectory() as root:
        seconds = time_compare(Path(root), args.env_ids, args.steps) | time_sweep(Path(root), args.env_ids)
    rows = [[name, f"{value:.1f}"] for name, value in seconds.items()]
    print(format_markdown_table([[f"On {os.cpu_count()} cores", "seconds"], *rows]))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
