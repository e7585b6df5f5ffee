"""Comparisons across envs, after Agarwal et al. (2021): their figures and their tables."""

from itertools import combinations

import numpy as np

from dqn_tools.compare import score_plots
from dqn_tools.compare.final_scores import Scores
from dqn_tools.compare.intervals import IntervalMethod, Statistic, describe_interval, estimate_statistic
from dqn_tools.compare.labels import select_common_envs
from dqn_tools.compare.normalization import MIN_ENVS_FOR_AGGREGATES, Normalization
from dqn_tools.compare.plots import FigureWriter
from dqn_tools.compare.score_plots import ScoreTable
from dqn_tools.compare.score_tables import drop_empty_columns, format_count_range, format_estimate, format_truncated
from dqn_tools.compare.seed_statistics import compute_probability_of_improvement
from dqn_tools.compare.table_formats import Table
from dqn_tools.console import print_warning

AGGREGATES: dict[str, Statistic] = {"Median": "median", "IQM": "IQM"}  # by panel title
MAX_PAIRWISE_ALGORITHMS = 5  # with more, only the best is compared with the others


def make_score_table(scores: Scores, envs: list[str], min_env_count: int) -> ScoreTable:
    labels, envs = select_common_envs({env: scores.by_env[env] for env in envs}, min_env_count, scores.published)
    return {label: {env: scores.get_values(env, label) for env in envs} for label in scores.labels if label in labels}


def normalize_scores(scores: Scores, normalization: Normalization) -> ScoreTable:
    """In percent. Empty unless the algorithms have enough of the normalization's envs in common."""
    envs = [env for env in scores.by_env if env in normalization.ranges]
    table = make_score_table(scores, envs, MIN_ENVS_FOR_AGGREGATES)
    if not table and len(envs) >= MIN_ENVS_FOR_AGGREGATES:
        print_warning(
            f"Skipped the aggregates: the algorithms have fewer than {MIN_ENVS_FOR_AGGREGATES} envs in common"
        )
    if table and (skipped := [label for label in scores.labels if label not in table]):
        reason = f"{normalization.env_noun}s are missing"
        print_warning(f"Skipped in the {normalization.name} figures, because {reason}: {'; '.join(skipped)}")
    return {
        label: {env: 100 * normalization.normalize_score(env, values) for env, values in by_env.items()}
        for label, by_env in table.items()
    }


def describe_aggregates(scores: Scores, normalized: ScoreTable, env_noun: str, method: IntervalMethod) -> str:
    envs = list(next(iter(normalized.values())))
    text = f"{scores.metric.capitalize()} on {len(envs)} {env_noun}s"
    text += f": {', '.join(envs)}." if len(envs) < len(scores.by_env) else "."
    if normalized.keys() - scores.means_only:
        for name, statistic in AGGREGATES.items():
            text += f" {name}: {describe_interval(statistic, method, len(envs))}."
        if method == "bootstrap":
            text += " With few seeds, bootstrap intervals are too narrow."
    if scores.means_only & normalized.keys():
        text += f" Where only means are published, the IQM is over {env_noun}s, not runs."
    return text


def report_aggregates(
    writer: FigureWriter, scores: Scores, normalized: ScoreTable, normalization: Normalization, method: IntervalMethod
) -> Table:
    estimates = {
        name: {label: estimate_statistic(statistic, [*row.values()], method) for label, row in normalized.items()}
        for name, statistic in AGGREGATES.items()
    }
    caption = describe_aggregates(scores, normalized, normalization.env_noun, method)
    score_plots.plot_aggregates(writer, estimates, normalization.format_axis_label(), caption)

    title = f"{normalization.name.capitalize()}, %"
    rows = [[title, "runs", f"seeds per {normalization.env_noun}", *AGGREGATES.values(), "truncated episodes"]]
    for label, by_env in normalized.items():
        results = [result for env in by_env for result in scores.by_env[env][label]]
        seed_range = format_count_range([len(values) for values in by_env.values()])
        run_cells = ["means only", ""] if label in scores.means_only else [str(len(results)), seed_range]
        cells = [format_estimate(by_label[label], decimals=1) for by_label in estimates.values()]
        rows.append([label, *run_cells, *cells, format_truncated(results)])
    return Table(drop_empty_columns(rows), caption)


def report_performance_profile(
    writer: FigureWriter, scores: Scores, normalized: ScoreTable, normalization: Normalization, method: IntervalMethod
) -> None:
    """Without normalized scores, each env is scaled by its worst and best run."""
    table = normalized
    x_label = normalization.format_axis_label()
    if not table:
        table, x_label = make_score_table(scores, list(scores.by_env), min_env_count=1), scores.metric.capitalize()
        envs = list(next(iter(table.values()), []))
        for env in envs if len(envs) > 1 else []:
            x_label = "Min-max normalized score (%)"
            env_scores = np.concatenate([by_env[env] for by_env in table.values()])
            for by_env in table.values():
                by_env[env] = 100 * (by_env[env] - env_scores.min()) / (np.ptp(env_scores) or 1)
    if any(len(by_env) > 1 or len(values) > 1 for by_env in table.values() for values in by_env.values()):
        score_plots.plot_performance_profile(writer, table, scores, x_label, method)


def get_paired_strata(scores: Scores, first: str, second: str) -> list[np.ndarray]:
    """The two algorithms' scores, alternating, on the envs where both have runs and one has more than a single run."""
    pairs = [(scores.get_values(env, first), scores.get_values(env, second)) for env in scores.by_env]
    return [values for x, y in pairs if len(x) * len(y) > 1 for values in (x, y)]


def report_improvement(writer: FigureWriter, scores: Scores, method: IntervalMethod) -> Table | None:
    """A published mean is not a run, so it is excluded."""
    labels = [label for label in scores.labels if label not in scores.means_only]
    pairs, probabilities = [], dict[str, list[float]]()
    for first, second in combinations(labels, 2):
        if strata := get_paired_strata(scores, first, second):
            probability = float(compute_probability_of_improvement(*strata))
            probabilities.setdefault(first, []).append(probability)
            probabilities.setdefault(second, []).append(1 - probability)
            pairs.append((first, second) if probability >= 0.5 else (second, first))
    if not pairs:
        return None
    if len(labels) > MAX_PAIRWISE_ALGORITHMS:
        best = max(probabilities, key=lambda label: float(np.mean(probabilities[label])))
        pairs = [pair for pair in pairs if best in pair]
    rows, estimates = [["X", "Y", "envs", "probability of improvement"]], {}
    for pair in pairs:
        strata = get_paired_strata(scores, *pair)
        estimates[pair] = estimate_statistic("improvement", strata, method)
        rows.append([*pair, str(len(strata) // 2), format_estimate(estimates[pair], decimals=2)])
    caption = "The probability that a run of X scores higher than a run of Y, averaged over envs, with a "
    caption += f"{describe_interval('improvement', method, len(scores.by_env))}."
    score_plots.plot_improvements(writer, estimates, caption)
    return Table(rows, caption, label_columns=2)
