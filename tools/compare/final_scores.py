"""The final score of each finished run, with the protocol that produced it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from dqn_tools.compare.protocols import Protocol, make_protocol
from dqn_tools.console import print_warning
from dqn_tools.runs.groups import Groups, flatten_groups
from dqn_tools.runs.logs import NO_POINTS, RETURN, RunLog

BY_EVALUATION, BY_TRAINING = "final evaluation", "training return, last tenth"


@dataclass
class Result:
    seed: str  # empty for a published mean over seeds
    score: float
    protocol: Protocol = field(default_factory=dict)
    episodes: int | None = None
    truncated_episodes: int | None = None


ResultsByEnv = dict[str, dict[str, list[Result]]]  # env name -> label -> one result per run


@dataclass
class Scores:
    metric: str  # what the runs' scores are
    by_env: ResultsByEnv
    labels: list[str]  # in display order
    published: set[str]  # the labels that were read from CSV files

    def __post_init__(self) -> None:
        self.means_only = {label for label in self.labels if not all(result.seed for result in self.get_results(label))}

    def get_results(self, label: str) -> list[Result]:
        return [result for by_label in self.by_env.values() for result in by_label.get(label, [])]

    def get_values(self, env: str, label: str) -> np.ndarray:
        return np.array([result.score for result in self.by_env[env].get(label, [])])


def compute_training_return(run: RunLog) -> float | None:
    """The mean over the episodes that ended in the last tenth of the run."""
    curve = run.curves.get(RETURN, NO_POINTS)
    returns = curve[curve[:, 0] > 0.9 * run.steps, 2]
    return float(returns.mean()) if len(returns) else None


def compute_overestimate(run: RunLog) -> float | None:
    predicted, actual = run.evaluation.get("predicted_value"), run.evaluation.get("actual_value")
    return None if predicted is None or actual is None else predicted - actual


METRICS: dict[str, Callable[[RunLog], float | None]] = {
    BY_EVALUATION: lambda run: run.mean_return,
    BY_TRAINING: compute_training_return,
    "predicted value": lambda run: run.evaluation.get("predicted_value"),
    "actual value": lambda run: run.evaluation.get("actual_value"),
    "overestimate": compute_overestimate,
}


def get_metric(metric: str, run: RunLog) -> float | None:
    value = METRICS[metric](run) if run.finished else None
    return value if value is not None and math.isfinite(value) else None


def get_metric_values(metric: str, runs: list[RunLog]) -> np.ndarray:
    return np.array([value for run in runs if (value := get_metric(metric, run)) is not None])


def get_result(metric: str, run: RunLog) -> Result | None:
    if (score := get_metric(metric, run)) is None:
        return None
    if metric == BY_TRAINING:
        protocol = {"scored_on": "training", "sticky_actions": run.get_sticky_probability()}
        return Result(run.seed, score, make_protocol(protocol))
    episodes, protocol = len(run.evaluation.get("returns", [])) or None, run.evaluation.get("protocol", {})
    return Result(
        run.seed, score, make_protocol(protocol), episodes, episodes and run.evaluation.get("episodes_cut_off")
    )


def collect_scores(groups: Groups, published: ResultsByEnv, labels: list[str]) -> Scores:
    finished = [(env, label, run) for env, label, run in flatten_groups(groups) if run.finished]
    metric = BY_EVALUATION if all(run.mean_return is not None for *_, run in finished) else BY_TRAINING
    by_env = {env: dict(by_label) for env, by_label in published.items()}
    for env, label, run in finished:
        if result := get_result(metric, run):
            by_env.setdefault(env, {}).setdefault(label, []).append(result)
        else:
            print_warning(f"Skipped the score of {run.run_dir}: its {metric} is missing or not finite")
    by_env = {env: {label: by_env[env][label] for label in labels if label in by_env[env]} for env in sorted(by_env)}
    scored_labels = [label for label in labels if any(label in by_label for by_label in by_env.values())]
    published_labels = {label for by_label in published.values() for label in by_label}
    return Scores(metric if groups else "score", by_env, scored_labels, published_labels)
