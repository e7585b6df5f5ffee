"""The metadata of a run directory: its config, its step count, its final evaluation and the source that trained it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dqn_tools.runs.source_hashes import SCRIPT, UNKNOWN, SourceHashes, SourceHistory, hash_module, hash_script


@dataclass
class RunMetadata:
    config: dict[str, Any]
    steps: int  # at the last checkpoint, even if that has been deleted
    finished: bool
    evaluation: dict[str, Any]  # the latest one, which is the final one if `finished`
    source_history: SourceHistory


def is_finished(flags: dict[str, Any], result_step: int, tolerance: float = 0.0) -> bool:
    """Whether a run's last result is from its last step, or from within the fraction `tolerance` of it."""
    return result_step >= (1 - tolerance) * get_requested_steps(flags)


def get_requested_steps(flags: dict[str, Any]) -> int:
    return 0 if flags.get("eval_only") is True else int(flags["total_timesteps"])


def read_json(path: Path) -> dict[str, Any]:
    """Return an empty dict if the file does not exist."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except ValueError, TypeError:
        raise ValueError(f"{path.name} is not a valid JSON object") from None


def find_replay_files(run_dir: Path) -> list[Path]:
    return list(run_dir.glob("checkpoint-[0-9]*.replay"))


def hash_snapshot(script: Path, module_files: list[str]) -> SourceHashes:
    return {SCRIPT: hash_script(script)} | {name: hash_module(script.parent / name) for name in module_files}


def get_source_history(run_dir: Path, entries: list[dict[str, Any]], steps: int) -> SourceHistory:
    """The source versions that trained at least one of the first `steps` steps."""
    if not entries or entries[0]["file"].startswith("code-0/"):  # 0.1.0 stored one snapshot, and did not list it
        snapshots = list(run_dir.glob("*.py"))
        if len(snapshots) != 1:
            return [({SCRIPT: UNKNOWN}, 0)]
        entries = [{"file": snapshots[0].name, "from_step": 0}, *entries]

    trained, end_step = [], steps
    for entry in reversed(entries):
        if entry["from_step"] < end_step:
            trained.append(entry)
            end_step = entry["from_step"]
    history: SourceHistory = []
    for entry in reversed(trained or entries[-1:]):
        hashes = hash_snapshot(run_dir / entry["file"], entry.get("modules", []))
        if not history or hashes != history[-1][0]:
            history.append((hashes, entry["from_step"]))
    return history


def read_metadata(run_dir: Path) -> RunMetadata | None:
    """Return None unless one of the training scripts, or a copy of one, has written to `run_dir`."""
    config = read_json(run_dir / "config.json")
    if not {"args", "schedule_steps"} <= config.keys():
        return None
    evaluation = read_json(run_dir / "evaluation.json")
    evaluation_step = evaluation.get("step", -1)
    finished = is_finished(config["args"], evaluation_step) and evaluation_step == config.get("step", evaluation_step)
    if "step" in config:
        steps = config["step"]
    elif finished:  # 0.1.0 did not store the step
        steps = evaluation_step
    else:
        steps = min((int(path.stem.removeprefix("checkpoint-")) for path in find_replay_files(run_dir)), default=0)
    return RunMetadata(config, steps, finished, evaluation, get_source_history(run_dir, config.get("code", []), steps))
