"""Writes a run's metadata as the training scripts do, and starts quickly. Files in the working directory control it."""

import argparse
import json
import os
import signal
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock

LOSS = 1


@dataclass
class Args:
    env_id: str = ""
    seed: int = 1
    run_dir: str = ""
    total_timesteps: int = 100
    bonus: int = 0  # added to the score, as an evaluation flag might
    name: str = ""


def check(args: Args) -> None:
    if ":" in args.env_id:
        __import__(args.env_id.partition(":")[0])
    if args.bonus < 0:
        sys.exit("error: --bonus must be at least 0")


def save_snapshot(args: Args, run_dir: Path, step: int) -> dict:
    (run_dir / f"{step}.py").write_bytes(Path(__file__).read_bytes())
    modules = [Path(sys.modules[name].__file__) for name in args.env_id.split(":")[:-1]]
    for path in modules:
        (run_dir / path.name).write_bytes(path.read_bytes())
    return {"file": f"{step}.py", "from_step": step, "modules": [path.name for path in modules]}


def train(args: Args, run_dir: Path) -> None:
    check(args)
    config_path = run_dir / "config.json"
    config = json.loads(config_path.read_text()) if config_path.exists() else {"step": 0, "code": []}
    (run_dir / "pid").write_text(str(os.getpid()))
    with open(run_dir / "launches", "a") as file:
        file.write("x")
    start_time, step = time.time(), config["step"]
    while Path(f"block-{args.seed}").exists():
        time.sleep(0.02)
    if Path(f"fail-{args.seed}").exists():
        sys.exit("error: injected failure")
    if step < args.total_timesteps:
        if step and not (run_dir / "checkpoint-1.replay").exists():
            sys.exit("error: checkpoint-1.replay not found")
        (run_dir / "checkpoint-1.replay").write_bytes(bytes(500_000))
        config["code"].append(save_snapshot(args, run_dir, step))
    config["step"] = args.total_timesteps = max(step, args.total_timesteps)
    config_path.write_text(json.dumps(config | {"args": asdict(args), "schedule_steps": 100}))
    evaluation = {"step": config["step"], "mean_return": args.seed + args.bonus, "times": [start_time, time.time()]}
    evaluation["environment"] = [os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")]
    (run_dir / "evaluation.json").write_text(json.dumps(evaluation))


def parse_args(defaults: dict) -> Args:
    parser = argparse.ArgumentParser()  # faster to import than tyro
    for name, value in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(value), default=value)
    return Args(**vars(parser.parse_args()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    arguments = parse_args(asdict(Args()))
    if (stored_path := Path(arguments.run_dir, "config.json")).exists():
        arguments = parse_args(json.loads(stored_path.read_text())["args"])
    with filelock.FileLock(Path(arguments.run_dir, ".lock"), timeout=0):
        train(arguments, Path(arguments.run_dir))
