"""Reads curves and final scores from CSV files: published results, or a saved scores.csv."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from dqn_tools.compare.csv_tables import Row, read_rows
from dqn_tools.compare.final_scores import Result, ResultsByEnv
from dqn_tools.compare.protocols import make_protocol, parse_protocol
from dqn_tools.console import exit_with_error, print_warning
from dqn_tools.human_scores import get_default_sticky_probability, get_env_name

PublishedCurves = dict[str, dict[str, list[tuple[float, float]]]]  # env -> label -> (step, score)

SUMMARY_ROWS = {"total", "sum", "mean", "average", "median", "iqm"}


def read_curves(path: Path) -> PublishedCurves:
    """Keyed by env id."""
    curves: PublishedCurves = defaultdict(lambda: defaultdict(list))
    for row in read_rows(path, ("label", "env_id", "step", "score")):
        curves[row.cells["env_id"]][row.cells["label"]].append((row.numbers["step"], row.numbers["score"]))
    return curves


def parse_count(row: Row, column: str) -> int | None:
    if not (text := row.cells.get(column)):
        return None
    if not (match := re.fullmatch(r"(\d{1,3}([.,' ]\d{3})+|\d+)([.,]0{1,2})?", text)):
        exit_with_error(f"{row.location}: {column} must be a nonnegative integer, got {text!r}")
    return int(re.sub(r"\D", "", match[1]))


def get_seed(row: Row) -> str:
    return re.sub(r"^(\d+)[.,]0$", r"\1", row.cells.get("seed", ""))  # pandas writes 1.0 if any seed is missing


def parse_result(row: Row) -> Result:
    env_id = row.cells["env_id"]
    protocol = make_protocol({"sticky_actions": get_default_sticky_probability(env_id)})
    protocol |= parse_protocol(row.cells.get("protocol", ""))
    episodes, truncated = parse_count(row, "episodes"), parse_count(row, "truncated_episodes")
    if truncated is not None and (episodes is None or truncated > episodes):
        exit_with_error(f"{row.location}: truncated_episodes is {truncated}, so episodes must be at least {truncated}")
    return Result(get_seed(row), row.numbers["score"], protocol, episodes, truncated)


def read_scores(paths: Sequence[Path]) -> tuple[ResultsByEnv, list[str]]:
    """Return the results, and their labels in order. Without a label column, the file's name is the label."""
    results: ResultsByEnv = {}
    first_rows: dict[tuple[str, ...], Row] = {}
    for path in paths:
        for row in read_rows(path, ("env_id", "score")):
            if not row.cells.keys() & {"label", "seed"}:
                exit_with_error(f"{path} needs a column named label, or one named seed")
            label, env = row.cells.get("label", path.stem), get_env_name(row.cells["env_id"])
            if env.lower() in SUMMARY_ROWS:
                print_warning(f"Skipped {row.location}, since {env!r} is a summary of other rows and not an env")
                continue
            first = first_rows.setdefault((label, env, get_seed(row), row.cells.get("folder", "")), row)
            if first is row:
                results.setdefault(env, {}).setdefault(label, []).append(parse_result(row))
            elif first.cells["env_id"] != row.cells["env_id"]:
                print_warning(f"Skipped {row.location}, which repeats the game, label and seed of {first.location}")
            else:
                exit_with_error(f"{row.location}: a second score for {label!r} on {env}; give each row its own seed")
    return results, list(dict.fromkeys(label for label, *_ in first_rows))


def select_matching_envs[T](flag: str, by_env: dict[str, T], run_envs: Collection[str]) -> dict[str, T]:
    matching = {env: value for env, value in by_env.items() if env in run_envs}
    unmatched = ", ".join(sorted(by_env.keys() - matching.keys()))
    if by_env and not matching:
        exit_with_error(f"{flag}: no run has any of the envs {unmatched}. The runs have {', '.join(sorted(run_envs))}")
    if unmatched:
        print_warning(f"Skipped in {flag}, since no run has these envs: {unmatched}")
    return matching
