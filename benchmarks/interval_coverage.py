"""Measure how often the 95% intervals of dqn-compare contain the true value, in seeded simulations.

python benchmarks/interval_coverage.py
"""

from dataclasses import dataclass
from typing import get_args

import numpy as np
import tyro
from scipy import stats

from dqn_tools.compare.intervals import IntervalMethod, Statistic, estimate_statistic
from dqn_tools.console import exit_with_error, format_markdown_table

SEED_COUNTS = 3, 5, 10
POPULATION_SIZE = 4000  # quantiles that represent each env's distribution
DISTRIBUTIONS = {"normal": stats.norm(), "skewed": stats.lognorm(0.5), "very skewed": stats.lognorm(1)}
SUITES: dict[str, list[tuple[float, float]]] = {  # the mean and the standard deviation of each env's scores
    "1 env": [(0, 1)],
    "2 overlapping envs": [(0, 1), (1, 2)],
    "2 disjoint envs": [(0, 1), (10, 1)],
    "3 disjoint envs": [(0, 1), (10, 1), (20, 1)],
    "5 envs": [(20, 5), (40, 15), (50, 10), (80, 30), (150, 40)],
    "26 envs": [(mean, 0.4 * mean) for mean in np.geomspace(5, 300, 26)],
}
IMPROVEMENTS = 0, 1, 2.5  # of X over Y, in standard deviations
PROFILE_LEVELS = 0.05, 0.5, 0.8  # the thresholds, as quantiles of all scores


@dataclass
class Args:
    trials: int = 4000  # for each statistic, suite, distribution and seed count
    interval: IntervalMethod = "student"
    statistics: tuple[Statistic, ...] = get_args(Statistic)


def make_population(suite: str, distribution_name: str) -> np.ndarray:
    """Return each env's possible scores, which are equally likely, in an array of shape (envs, POPULATION_SIZE)."""
    quantiles = DISTRIBUTIONS[distribution_name].ppf((np.arange(POPULATION_SIZE) + 0.5) / POPULATION_SIZE)
    return np.array([mean + deviation * stats.zscore(quantiles) for mean, deviation in SUITES[suite]])


@dataclass
class Simulation:
    seed_count: int
    trial_count: int
    method: IntervalMethod

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def measure_coverage(
        self, statistic: Statistic, population: np.ndarray, truth: float, threshold: float = 0
    ) -> float:
        strata = [self.rng.choice(scores, (self.trial_count, self.seed_count)) for scores in population]
        _, low, high = estimate_statistic(statistic, strata, self.method, np.array(threshold))
        return float(np.mean((low <= truth) & (truth <= high)))

    def measure_improvement_coverage(self, population: np.ndarray, improvement: float) -> float:
        improved = population + improvement * population.std(-1, keepdims=True)
        truth = stats.mannwhitneyu(improved[0], population[0]).statistic / POPULATION_SIZE**2  # the same on each env
        alternating = np.stack([improved, population], 1).reshape(-1, POPULATION_SIZE)
        return self.measure_coverage("improvement", alternating, truth)

    def measure_min_coverage(self, statistic: Statistic, population: np.ndarray) -> float:
        """The lowest coverage over IMPROVEMENTS or PROFILE_LEVELS, for the statistics that depend on those."""
        if statistic == "improvement":
            return min(self.measure_improvement_coverage(population, improvement) for improvement in IMPROVEMENTS)
        if statistic == "profile":
            thresholds = np.quantile(population, PROFILE_LEVELS)
            return min(self.measure_coverage(statistic, population, np.mean(population > x), x) for x in thresholds)
        if statistic == "IQM":
            return self.measure_coverage(statistic, population, stats.trim_mean(population, 0.25, axis=None))
        return self.measure_coverage(statistic, population, np.median(population.mean(-1)))

    def measure_suites(self, statistic: Statistic, distribution_name: str) -> list[float]:
        """Return the coverage on each suite for which dqn-compare reports `statistic`."""
        suites = list(SUITES)
        if statistic == "mean":
            suites = suites[:1]
        elif statistic in ("median", "IQM"):
            suites = suites[1:]
        return [self.measure_min_coverage(statistic, make_population(suite, distribution_name)) for suite in suites]


def main(args: Args) -> None:
    if args.trials < 1:
        exit_with_error(f"--trials must be at least 1, got {args.trials}")
    rows = [["Coverage over suites, %", "scores", *(f"{count} seeds" for count in SEED_COUNTS)]]
    for statistic in args.statistics:
        for distribution_name in DISTRIBUTIONS:
            cells = []
            for seed_count in SEED_COUNTS:
                simulation = Simulation(seed_count, args.trials, args.interval)
                coverages = simulation.measure_suites(statistic, distribution_name)
                cells.append(" to ".join(f"{100 * value:.1f}" for value in sorted({min(coverages), max(coverages)})))
            rows.append([statistic, distribution_name, *cells])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
