"""Reads one run for a comparison, whether a script of this project wrote it or one of CleanRL's."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dqn_tools.human_scores import get_default_sticky_probability
from dqn_tools.runs.event_files import EVENT_FILES, EventFile, read_event_file
from dqn_tools.runs.metadata import RunMetadata, get_source_history, is_finished, read_metadata
from dqn_tools.runs.source_hashes import UNKNOWN, SourceHistory, format_history, hash_bytes

Curves = dict[str, np.ndarray]  # tag -> rows of (step, hours, value)

RETURN, SPEED = "charts/episodic_return", "charts/SPS"
EVALUATION, PREDICTED, ACTUAL = "eval/episodic_return", "eval/predicted_value", "eval/actual_value"
OVERESTIMATE = "eval/overestimate"  # derived, not logged
NO_POINTS = np.empty((0, 3))
CLEANRL = "CleanRL"  # the source of a run without config.json and a snapshot
IDENTITY_FLAGS = {"exp_name", "env_id", "seed", "run_dir"}
# These change neither what is learned nor the evaluation protocol.
IGNORED_FLAGS = {
    *("log_frequency", "checkpoint_frequency", "eval_frequency", "eval_episodes", "capture_video", "save_model"),
    *("track", "wandb_project_name", "wandb_entity", "upload_model", "hf_entity"),
    *("cuda", "torch_deterministic", "compile"),
}


@dataclass
class RunLog:
    run_dir: Path
    flags: dict[str, Any]
    hardware: str
    steps: int
    finished: bool
    evaluation: dict[str, Any]  # the latest one; may be empty
    curves: Curves
    source_history: SourceHistory = field(default_factory=list)  # empty for CleanRL
    error: str = ""  # why `curves` is empty, if the event files are corrupt or incomplete
    settings: dict[str, str] = field(init=False)  # what runs must have in common to be aggregated

    def __post_init__(self) -> None:
        self.name, self.env_id, self.seed = (str(self.flags[name]) for name in ("exp_name", "env_id", "seed"))
        excluded = IDENTITY_FLAGS | IGNORED_FLAGS
        self.settings = {name: str(value) for name, value in self.flags.items() if name not in excluded}
        self.settings |= {"sticky_actions": str(self.get_sticky_probability()), "source": self.format_source()}

    @property
    def mean_return(self) -> float | None:
        """Of the final evaluation."""
        return self.evaluation.get("mean_return") if self.finished else None

    def get_sticky_probability(self) -> Any:
        """Without the flag, the env id sets it."""
        value = self.flags.get("sticky_actions")
        if value is None:
            value = self.evaluation.get("protocol", {}).get("sticky_actions")
        if value is None:
            value = get_default_sticky_probability(self.env_id) or 0
        return float(value) if type(value) is int else value

    def format_source(self, excluded_modules: Sequence[str] = ()) -> str:
        """Two missing snapshots may have differed, so each gets a unique name."""
        if not self.source_history:
            return CLEANRL
        unique_name = f"{UNKNOWN}-{hash_bytes(bytes(self.run_dir.resolve()))}"
        return format_history(self.source_history, excluded_modules).replace(UNKNOWN, unique_name)


def parse_hyperparameters(file: EventFile) -> dict[str, str]:
    rows = re.findall(r"^\|(\w+)\|(.*)\|$", file.hyperparameters, re.MULTILINE)
    return {name: value.strip("` ") for name, value in rows}


def get_last_step(curves: Curves) -> int:
    return int(max((curve[:, 0].max(initial=0) for curve in curves.values()), default=0))


def read_event_files(run_dir: Path, extra_tags: Sequence[str]) -> list[EventFile]:
    """There is one for each start of the run. The oldest comes first."""
    tags = {RETURN, SPEED, EVALUATION, PREDICTED, ACTUAL, *extra_tags}
    files = [read_event_file(path, tags) for path in sorted(run_dir.glob(EVENT_FILES))]
    return sorted(files, key=lambda file: file.start_time)


def merge_event_files(files: list[EventFile]) -> Curves:
    """Steps repeated after a resume count once, and pauses not at all. An evaluation replaces one at the same step."""
    curves: Curves = {}
    for file in files:
        if file.first_step:
            curves = {tag: curve[curve[:, 0] < file.first_step] for tag, curve in curves.items()}
        previous_hours = max((curve[-1, 1] for curve in curves.values() if len(curve)), default=0)
        evaluation_steps = file.scalars.get(EVALUATION, NO_POINTS)[:, 0]
        for tag in [tag for tag in curves if tag.startswith("eval/")]:
            curves[tag] = curves[tag][~np.isin(curves[tag][:, 0], evaluation_steps)]
        for tag, points in file.scalars.items():
            steps, times, values = points.T
            points = np.column_stack([steps, previous_hours + (times - file.start_time) / 3600, values])
            if tag.startswith("eval/"):
                points = points[np.diff(steps, append=np.inf) != 0]
            curves[tag] = np.concatenate([curves.get(tag, NO_POINTS), points])
    return curves


def get_plot_series(curves: Curves, extra_tags: Sequence[str], max_step: float = math.inf) -> Curves:
    """Add OVERESTIMATE. SPEED is read to validate the step coverage, and kept only on request."""
    predicted, actual = curves.get(PREDICTED, NO_POINTS), curves.get(ACTUAL, NO_POINTS)
    _, predicted_indices, actual_indices = np.intersect1d(predicted[:, 0], actual[:, 0], return_indices=True)
    overestimate = predicted[predicted_indices]
    overestimate[:, 2] -= actual[actual_indices, 2]
    series = {OVERESTIMATE: overestimate} | {tag: curves[tag] for tag in curves if tag != SPEED or tag in extra_tags}
    series = {tag: curve[curve[:, 0] <= max_step] for tag, curve in series.items()}
    return {tag: curve for tag, curve in series.items() if len(curve)}


def validate_step_coverage(files: list[EventFile], metadata: RunMetadata) -> None:
    """Scripts write their scalars as they go, so each file must reach the first step of the next."""
    last_step, tolerance = 0, 1.0
    for file in [*files, EventFile({}, math.inf, first_step=metadata.steps + 1)]:
        if file.first_step - 1 - last_step >= tolerance:
            raise ValueError(f"its event files lack steps {last_step + 1:,} to {file.first_step - 1:,}")
        if file.first_step or file.scalars:
            last_step = max(get_last_step(file.scalars), file.first_step - 1)
            flags = metadata.config["args"] | parse_hyperparameters(file)
            log_interval = max(float(flags.get("log_frequency", math.inf)), float(flags.get("num_envs", 1)))
            tolerance = 1 if file.is_truncated else 2 * log_interval
    has_final_evaluation = any(metadata.steps in file.scalars.get(EVALUATION, NO_POINTS)[:, 0] for file in files)
    if metadata.finished and not has_final_evaluation:
        raise ValueError("its event files end before its final evaluation")


def read_native_run(run_dir: Path, metadata: RunMetadata, extra_tags: Sequence[str]) -> RunLog:
    config = metadata.config
    run = RunLog(
        run_dir,
        flags=config["args"] | {"schedule_steps": config["schedule_steps"]},
        hardware=f"{config['device']} {config['dtype']}",
        steps=metadata.steps,
        finished=metadata.finished,
        evaluation=metadata.evaluation,
        curves={},
        source_history=metadata.source_history,
    )
    # Points past the checkpoint may come from a source version that `source_history` does not include yet.
    has_newer_source = any(entry["from_step"] >= metadata.steps > 0 for entry in config.get("code", []))
    max_step = metadata.steps if metadata.finished or has_newer_source else math.inf
    try:
        validate_step_coverage(files := read_event_files(run_dir, extra_tags), metadata)
        run.curves = get_plot_series(merge_event_files(files), extra_tags, max_step)
    except ValueError as error:
        run.error = str(error)
    return run


def read_cleanrl_run(run_dir: Path, extra_tags: Sequence[str]) -> RunLog:
    """Also reads the minimal script's runs, which add a snapshot of their source."""
    files = read_event_files(run_dir, extra_tags)
    flags = {name: value for file in files for name, value in parse_hyperparameters(file).items()}
    if not {"exp_name", "env_id", "seed", "total_timesteps"} <= flags.keys():
        raise ValueError("it has no config.json and no hyperparameters table")
    if "run_dir" in flags and any(file.first_step for file in files):
        raise ValueError("its config.json is missing")
    curves = merge_event_files(files)
    returns = curves.pop(EVALUATION, NO_POINTS)[:, 2]  # CleanRL logs these by episode index, not by step
    steps = get_last_step(curves)
    finished = is_finished(flags, steps, tolerance=0.01)  # CleanRL logs nothing at its last step
    if finished and files[-1].is_truncated:
        raise ValueError("its event file is truncated")
    evaluation = {"mean_return": float(returns.mean()), "returns": returns.tolist()} if len(returns) else {}
    hardware = f"cuda={flags.get('cuda')}"
    source_history = get_source_history(run_dir, [], steps) if any(run_dir.glob("*.py")) else []
    series = get_plot_series(curves, extra_tags)
    return RunLog(run_dir, flags, hardware, steps, finished, evaluation, series, source_history)


def read_run(run_dir: Path, extra_tags: Sequence[str] = ()) -> RunLog:
    metadata = read_metadata(run_dir)
    return read_native_run(run_dir, metadata, extra_tags) if metadata else read_cleanrl_run(run_dir, extra_tags)
