"""Final scores and their protocols as tables, and as a CSV file with one row per run."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from dqn_tools.compare.csv_tables import write_csv
from dqn_tools.compare.final_scores import METRICS, Result, Scores, get_metric, get_metric_values, get_result
from dqn_tools.compare.intervals import Estimate, IntervalMethod, describe_interval, estimate_statistic
from dqn_tools.compare.normalization import HUMAN_NORMALIZATION, Normalization
from dqn_tools.compare.protocols import find_differences, format_protocol, make_protocol, merge_protocols
from dqn_tools.compare.table_formats import Table
from dqn_tools.console import escape_markdown
from dqn_tools.human_scores import HUMAN_PROTOCOL
from dqn_tools.runs.groups import Groups, flatten_groups


def format_number(value: float) -> str:
    return f"{value:,.{2 if abs(value) < 10 else 1 if abs(value) < 1000 else 0}f}"


def format_count_range(counts: Collection[int]) -> str:
    """For example "3", or "3 to 5"."""
    return " to ".join(map(str, sorted({min(counts), max(counts)})))


def format_estimate(estimate: Estimate, decimals: int | None = None) -> str:
    value, low, high = (format_number(number) if decimals is None else f"{number:.{decimals}f}" for number in estimate)
    return value if np.isnan(estimate.low) else f"{value} ({low} to {high})"


def format_mean(values: np.ndarray, method: IntervalMethod | None) -> str:
    if not len(values):
        return ""
    if not method:
        return format_number(values.mean())
    estimate = estimate_statistic("mean", [values], method)
    if method == "student" and not np.isnan(estimate.low):
        return f"{format_number(estimate.value)} ± {format_number(estimate.high - estimate.value)}"
    return format_estimate(estimate)


def format_truncated(results: list[Result]) -> str:
    """For example "5 of 90", or "5 of 60 (2 of 3 runs)" if one run has no count."""
    if not (counted := [result for result in results if result.truncated_episodes is not None]):
        return ""
    truncated = sum(result.truncated_episodes or 0 for result in counted)
    text = f"{truncated:,} of {sum(result.episodes or 0 for result in counted):,}"
    return text + f" ({len(counted)} of {len(results)} runs)" * (len(counted) < len(results))


def drop_empty_columns(rows: list[list[str]]) -> list[tuple[str, ...]]:
    """The first row is the header, which does not count."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return list(zip(*columns, strict=True))


def make_runs_table(groups: Groups, scores: Scores, labels: list[str], method: IntervalMethod) -> Table | None:
    """One row for each algorithm and env that has runs, in run directories or in a CSV file."""
    metrics = list(dict.fromkeys([*(METRICS if groups else []), scores.metric]))
    rows = [["Algorithm", "env", "seeds", *metrics, f"{scores.metric} by seed", "truncated episodes"]]
    for env in sorted(groups.keys() | scores.by_env.keys()):
        for label in labels:
            runs, results = groups.get(env, {}).get(label, []), scores.by_env.get(env, {}).get(label, [])
            if not (runs or results) or label in scores.means_only:
                continue
            finished_count = sum(run.finished for run in runs) if runs else len(results)
            unfinished_count = sum(not run.finished for run in runs)
            row = [label, env, f"{finished_count}" + f" (+{unfinished_count} unfinished)" * bool(unfinished_count)]
            for metric in metrics:
                is_score = metric == scores.metric
                values = np.array([result.score for result in results]) if is_score else get_metric_values(metric, runs)
                row.append(
                    format_mean(values, method) + f" ({len(values)} of them)" * (0 < len(values) < finished_count)
                )
            by_seed = "; ".join(f"{result.seed}: {format_number(result.score)}" for result in results)
            rows.append([*row, by_seed, format_truncated(results)])
    if len(rows) == 1:
        return None
    return Table(drop_empty_columns(rows), f"Means over finished seeds, with a {describe_interval('mean', method)}.")


def make_envs_table(scores: Scores, method: IntervalMethod | None = None) -> Table:
    """The mean scores, with one row per env and one column per algorithm. Without `method` they have no intervals."""
    rows = [[scores.metric.capitalize(), *scores.labels]]
    for env in scores.by_env:
        values_by_label = [scores.get_values(env, label) for label in scores.labels]
        rows.append([env, *(format_mean(values, method) for values in values_by_label)])
    if not method:
        return Table(rows)

    run_labels = set(scores.labels) - scores.means_only
    counts = [len(by_label[label]) for by_label in scores.by_env.values() for label in run_labels & by_label.keys()]
    sentences = []
    if counts:
        interval = describe_interval("mean", method)
        sentences.append(f"Means over seeds ({format_count_range(counts)} per env), with a {interval}.")
    if scores.means_only:
        sentences.append("Published means have no interval.")
    return Table(rows, " ".join(sentences))


def make_protocols_table(scores: Scores) -> Table:
    rows = [["Protocol of", "parameters", "episodes per run", "truncated episodes"]]
    for label in scores.labels:
        results = scores.get_results(label)
        protocol = format_protocol(merge_protocols(result.protocol for result in results)) or "not stated"
        episodes = "/".join(map(str, sorted({result.episodes for result in results if result.episodes})))
        rows.append([label, protocol, episodes, format_truncated(results)])
    return Table(drop_empty_columns(rows))


def format_protocol_differences(scores: Scores, is_human_normalized: bool) -> str:
    """If `is_human_normalized`, the protocol of the random and human scores is compared too."""
    protocols = []
    for env, by_label in scores.by_env.items():
        for label, results in by_label.items():
            defaults = {} if label in scores.published else {"scored_on": "evaluation"}
            for result in results:
                protocols.append(
                    (env, label, defaults | result.protocol | make_protocol({"episodes": result.episodes}))
                )
    if is_human_normalized:
        protocols.append(("", "random and human scores", make_protocol(HUMAN_PROTOCOL | {"scored_on": "evaluation"})))
    lines = [f"- {escape_markdown(difference)}" for difference in find_differences(protocols)]
    return "\n".join(["The evaluation protocols differ:", "", *lines]) if lines else ""


def get_normalized_score(normalization: Normalization, env: str, result: Result) -> float | None:
    return normalization.normalize_score(env, result.score) if env in normalization.ranges else None


def write_scores_csv(groups: Groups, metric: str, normalization: Normalization, path: Path) -> None:
    header = ["label", "env_id", "seed", "score", "human_normalised", "steps", "finished"]
    header += [name.partition(",")[0].replace(" ", "_") for name in METRICS]
    header += ["folder", "episodes", "truncated_episodes", "protocol", "normalized"]
    rows = []
    for env, label, run in flatten_groups(groups):
        result = get_result(metric, run) or Result(run.seed, np.nan)
        human_normalized = get_normalized_score(HUMAN_NORMALIZATION, env, result)
        row = [label, run.env_id, run.seed, result.score, human_normalized, run.steps, run.finished]
        row += [get_metric(name, run) for name in METRICS]
        row += [str(run.run_dir), result.episodes, result.truncated_episodes, format_protocol(result.protocol)]
        row.append(get_normalized_score(normalization, env, result))
        rows.append(row)
    write_csv(path, header, rows)
