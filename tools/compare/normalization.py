"""The scale on which scores of different envs are aggregated: Atari's human-normalized one, or a file's."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dqn_tools.compare.csv_tables import read_rows
from dqn_tools.console import exit_with_error, print_warning
from dqn_tools.human_scores import RANDOM_AND_HUMAN, get_env_name

MIN_ENVS_FOR_AGGREGATES = 2


@dataclass
class Normalization:
    ranges: dict[str, tuple[float, float]]  # env name -> the scores that map to 0 and to 1
    name: str = "normalized"
    env_noun: str = "env"
    description: str = "An env's low reference score is 0% and its high one 100%."

    def normalize_score(self, env: str, score: Any) -> Any:
        """`score` is a number or an array."""
        low, high = self.ranges[env]
        return (score - low) / (high - low)

    def format_axis_label(self) -> str:
        return f"{self.name.capitalize()} score (%)"


HUMAN_NORMALIZATION = Normalization(
    RANDOM_AND_HUMAN, "human-normalized", "game", "A random policy scores 0% and a human tester 100%."
)


def read_normalization(path: Path) -> Normalization:
    ranges: dict[str, tuple[float, float]] = {}
    for row in read_rows(path, ("env_id", "low", "high")):
        env = get_env_name(row.cells["env_id"])
        low = row.numbers["low"]
        high = row.numbers["high"]
        if high <= low:
            exit_with_error(f"{row.location}: high must be greater than low, got low={low:g} and high={high:g}")
        if ranges.get(env, (low, high)) != (low, high):
            exit_with_error(f"{row.location}: {env} already has another low and high")
        ranges[env] = low, high
    return Normalization(ranges)


def validate_normalized_envs(normalization: Normalization, envs: Collection[str]) -> None:
    """`envs` are those of the comparison. The file may list others too."""
    missing = sorted(set(envs) - normalization.ranges.keys())
    if len(envs) - len(missing) < MIN_ENVS_FOR_AGGREGATES:
        exit_with_error(
            f"--normalize must list at least {MIN_ENVS_FOR_AGGREGATES} of the compared envs, which are "
            f"{', '.join(sorted(envs))}. It lists {', '.join(normalization.ranges)}"
        )
    if missing:
        print_warning(f"Skipped in the aggregates, since --normalize does not list these envs: {', '.join(missing)}")
