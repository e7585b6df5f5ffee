"""Comparisons across envs, after Agarwal et al. (2021): their figures and their tables."""

from itertools import combinations

import numpy as np

from dqn_tools import score_plots
from dqn_tools.console import escape_markdown, format_markdown_table, print_warning
from dqn_tools.final_scores import Scores
from dqn_tools.human_scores import RANDOM_AND_HUMAN, normalize_score
from dqn_tools.labels import select_common_envs
from dqn_tools.plots import FigureWriter
from dqn_tools.score_plots import ScoreTable
from dqn_tools.score_tables import format_estimate, format_sparse_table, format_truncated
from dqn_tools.seed_statistics import (
    MIN_SEEDS_FOR_CI,
    compute_iqm,
    compute_median,
    compute_probability_of_improvement,
    compute_stratified_bootstrap,
)

MAX_PAIRWISE_ALGORITHMS = 5  # with more, only the best is compared with the others


def make_score_table(scores: Scores, envs: list[str], min_env_count: int) -> ScoreTable:
    labels, envs = select_common_envs({env: scores.by_env[env] for env in envs}, min_env_count, scores.published)
    return {label: {env: scores.get_values(env, label) for env in envs} for label in scores.labels if label in labels}


def normalize_scores(scores: Scores) -> ScoreTable:
    """Human-normalized, in percent. Empty unless the algorithms have two Atari games in common."""
    table = make_score_table(scores, [env for env in scores.by_env if env in RANDOM_AND_HUMAN], min_env_count=2)
    if table and (skipped := [label for label in scores.labels if label not in table]):
        print_warning(f"Skipped in the human-normalized figures, because games are missing: {'; '.join(skipped)}")
    return {
        label: {game: 100 * normalize_score(game, values) for game, values in by_game.items()}
        for label, by_game in table.items()
    }


def describe_aggregates(scores: Scores, normalized: ScoreTable) -> str:
    games = list(next(iter(normalized.values())))
    run_counts = [list(map(len, by_game.values())) for k, by_game in normalized.items() if k not in scores.means_only]
    text = f"{scores.metric.capitalize()} on {len(games)} games"
    text += f": {', '.join(games)}." if len(games) < len(scores.by_env) else "."
    if min_counts := [min(counts) for counts in run_counts if min(counts) > 1]:
        text += " 95% stratified bootstrap intervals"
        text += ", which tend to be too narrow with fewer than 5 seeds." if min(min_counts) < 5 else "."
    if any(1 in counts for counts in run_counts):
        text += " An interval needs at least 2 seeds on every game."
    if scores.means_only & normalized.keys():
        text += " Where only means are published, the IQM is over games, not runs."
    return text


def report_aggregates(writer: FigureWriter, scores: Scores, normalized: ScoreTable) -> str:
    estimates = {
        name: {label: compute_stratified_bootstrap(statistic, [*row.values()]) for label, row in normalized.items()}
        for name, statistic in {"Median": compute_median, "IQM": compute_iqm}.items()
    }
    rows = [["Human-normalized, %", "runs", "seeds per game", "median", "IQM", "truncated episodes"]]
    for label, by_game in normalized.items():
        results = [result for game in by_game for result in scores.by_env[game][label]]
        counts = list(map(len, by_game.values()))
        seed_range = " to ".join(map(str, sorted({min(counts), max(counts)})))
        run_cells = ["means only", ""] if label in scores.means_only else [str(len(results)), seed_range]
        cells = [format_estimate(by_label[label], decimals=1) for by_label in estimates.values()]
        rows.append([label, *run_cells, *cells, format_truncated(results)])
    method = describe_aggregates(scores, normalized)
    score_plots.plot_aggregates(writer, estimates, method)
    return f"{format_sparse_table(rows)}\n\n{escape_markdown(method)}"


def report_performance_profile(writer: FigureWriter, scores: Scores, normalized: ScoreTable) -> None:
    """Without human-normalized scores, each env is scaled by its worst and best run."""
    table, x_label = normalized, score_plots.NORMALIZED_LABEL
    if not table:
        table, x_label = make_score_table(scores, list(scores.by_env), min_env_count=1), scores.metric.capitalize()
        envs = list(next(iter(table.values()), []))
        for env in envs if len(envs) > 1 else []:
            x_label = "Min-max normalized score (%)"
            env_scores = np.concatenate([by_env[env] for by_env in table.values()])
            for by_env in table.values():
                by_env[env] = 100 * (by_env[env] - env_scores.min()) / (np.ptp(env_scores) or 1)
    if any(len(by_env) > 1 or len(values) > 1 for by_env in table.values() for values in by_env.values()):
        score_plots.plot_performance_profile(writer, table, scores, x_label)


def get_paired_strata(scores: Scores, first: str, second: str) -> list[np.ndarray]:
    """The two algorithms' scores, alternating, on the envs where both have runs and one has more than a single run."""
    pairs = [(scores.get_values(env, first), scores.get_values(env, second)) for env in scores.by_env]
    return [values for x, y in pairs if len(x) * len(y) > 1 for values in (x, y)]


def report_improvement(writer: FigureWriter, scores: Scores) -> str:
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
        return ""
    if len(labels) > MAX_PAIRWISE_ALGORITHMS:
        best = max(probabilities, key=lambda label: float(np.mean(probabilities[label])))
        pairs = [pair for pair in pairs if best in pair]
    rows, estimates = [["X", "Y", "envs", "probability of improvement"]], {}
    for pair in pairs:
        strata = get_paired_strata(scores, *pair)
        estimates[pair] = compute_stratified_bootstrap(compute_probability_of_improvement, strata, MIN_SEEDS_FOR_CI)
        rows.append([*pair, str(len(strata) // 2), format_estimate(estimates[pair], decimals=2)])
    method = "The probability that a run of X scores higher than a run of Y, averaged over envs. 95% stratified "
    method += f"bootstrap interval, given {MIN_SEEDS_FOR_CI} or more seeds of each on every env."
    score_plots.plot_improvements(writer, estimates, method)
    return f"{format_markdown_table(rows)}\n\n{method}"
