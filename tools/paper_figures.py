"""Reproduce three small experiments of the papers, in under a minute.

Figures 1 and 2 of van Hasselt, Guez and Silver (2016) show why a maximum overestimates and a double estimate does not.
The Blind Cliffwalk of Schaul et al. (2016) shows what prioritized replay saves; here it runs on dqn_replay.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import tyro

from dqn_replay import ReplayBuffer
from dqn_tools.compare.plots import FigureWriter, assign_styles, label_axes
from dqn_tools.console import exit_with_error, format_markdown_table, run_command

STATES = np.linspace(-6, 6, 1201)
FITS: list[tuple[str, Callable[[np.ndarray], np.ndarray], int]] = [  # the true value, and the degree of the fits
    ("sin(s)", np.sin, 6),
    ("2 exp(-s²)", lambda s: 2 * np.exp(-(s**2)), 6),
    ("2 exp(-s²)", lambda s: 2 * np.exp(-(s**2)), 9),
]


@dataclass
class Args:
    out: Path = Path("paper-figures")  # gets the figures, as PNG and PDF
    max_states: int = 13  # of the longest cliff walk, up to 16; each one more doubles the time
    runs: int = 10  # of each cliff walk


# ---- Double DQN, Figure 1


def compute_estimator_errors(actions: int, trials: int = 10_000) -> tuple[float, float]:
    """Of the maximum and of the double estimate, when every action is worth 0 and estimates are standard normal."""
    first, second = np.random.default_rng(actions).standard_normal((2, trials, actions))
    return first.max(1).mean(), second[np.arange(trials), first.argmax(1)].mean()


def plot_figure_1(writer: FigureWriter) -> list[list[str]]:
    counts = [str(2**power) for power in range(1, 11)]
    single, double = np.transpose([compute_estimator_errors(int(actions)) for actions in counts])
    figure, (axis,) = writer.create_subplots(1)
    positions = np.arange(len(counts))
    handles = {
        "single estimator": axis.bar(positions, single, -0.4, align="edge", color="C1")[0],
        "double estimator": axis.bar(positions, double, 0.4, align="edge", color="C0")[0],
    }
    axis.set_xticks(positions, counts)
    axis.grid(visible=False, axis="x")
    label_axes(figure, "Number of actions", "Mean error")
    writer.add_legend(figure, handles)
    writer.save(figure, "double_dqn_figure_1")
    return [["Actions", *counts], ["max", *map("{:.2f}".format, single)], ["double", *map("{:.2f}".format, double)]]


# ---- Double DQN, Figure 2


def get_sampled_states(action: int) -> np.ndarray:
    """The integers from -6 to 6, without two neighbors that depend on the action (0 to 9)."""
    return np.delete(np.arange(-6, 7), [action + 1, action + 2])


def compute_fit_errors(
    truth: Callable[[np.ndarray], np.ndarray], degree: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ten equally good actions' polynomial fits (10, states), and the errors of the max and of the double estimate."""
    fits = np.array(
        [np.polynomial.Polynomial.fit(s, truth(s), degree)(STATES) for s in map(get_sampled_states, range(10))]
    )
    double = fits[(fits.argmax(0) + 5) % 10, np.arange(len(STATES))]  # another fit evaluates the chosen action
    return fits, fits.max(0) - truth(STATES), double - truth(STATES)


def plot_figure_2(writer: FigureWriter) -> list[list[str]]:
    figure, axes = writer.create_subplots(9, columns=3)
    rows, handles = [["True value", "degree", "mean error of max", "of double"]], {}
    for (name, truth, degree), (left, middle, right) in zip(FITS, (axes[:3], axes[3:6], axes[6:]), strict=True):
        fits, single, double = compute_fit_errors(truth, degree)
        (handles["true value"],) = left.plot(STATES, truth(STATES), color="C3")
        (handles["fit for one action"],) = left.plot(STATES, fits[0], color="C2")
        left.plot(get_sampled_states(0), truth(get_sampled_states(0)), "o", color="C2")
        left.set_ylabel(f"{name}, degree {degree}")
        middle.plot(STATES, fits.T, color="C2", linewidth=0.5)
        (handles["maximum of the fits"],) = middle.plot(STATES, fits.max(0), "k--")
        right.axhline(0, color="0.6", linewidth=0.6)
        (handles["single estimator"],) = right.plot(STATES, single, color="C1")
        (handles["double estimator"],) = right.plot(STATES, double, color="C0")
        right.margins(y=0.2)
        for x, errors, color in (0.3, single, "C1"), (0.7, double, "C0"):
            right.text(x, 0.9, f"mean {errors.mean():+.2f}", color=color, ha="center", transform=right.transAxes)
        rows.append([name, str(degree), f"{single.mean():+.3f}", f"{double.mean():+.3f}"])
    for axis, title in zip(axes, ["True value and a fit", "All fits and their maximum", "Error"], strict=False):
        axis.set_title(title)
    figure.supxlabel("State")
    writer.add_legend(figure, handles)
    writer.save(figure, "double_dqn_figure_2")
    return rows


# ---- Prioritized replay, Blind Cliffwalk


def make_cliffwalk_replay(n: int, alpha: float, rng: np.random.Generator) -> ReplayBuffer:
    """All 2^n action sequences, each rolled out to its end, in random order. The correct action in state s is s % 2."""
    replay = ReplayBuffer(3 * 2**n, (1,), "float32", gamma=1 - 1 / n, alpha=alpha, seed=int(rng.integers(2**31)))
    states = np.arange(n + 1, dtype=np.float32).reshape(-1, 1, 1) % n
    for sequence in rng.permutation(2**n).tolist():
        replay.add(states[0], [0], [0], [False], first=[True])
        for state in range(n):
            action = sequence >> state & 1
            is_wrong, is_goal = action != state % 2, action == state % 2 and state == n - 1
            replay.add(states[state + 1], [action], [float(is_goal)], [is_wrong or is_goal], first=[False])
            if is_wrong:
                break
    return replay


def compute_true_values(n: int) -> list[float]:
    """Q*(state, action), at index 2 * state + action."""
    return [(1 - 1 / n) ** (n - 1 - state) * (action == state % 2) for state in range(n) for action in (0, 1)]


def count_updates_to_converge(n: int, alpha: float, linear: bool, seed: int) -> int:
    """Q-learning on one transition at a time, until the mean squared error is under 0.001.

    Q is one weight per state and action, plus, if `linear`, a bias that they all share.
    """
    rng = np.random.default_rng([n, seed])
    replay, truth = make_cliffwalk_replay(n, alpha, rng), compute_true_values(n)
    weights, bias = rng.normal(0, 0.1, 2 * n).tolist(), rng.normal(0, 0.1) * linear
    errors = np.subtract(weights, truth)
    total, squares, updates = float(errors.sum()), float(errors @ errors), count(1)  # the sums are kept up to date
    while True:
        batch = replay.sample(1 if alpha else 4096)  # uniform samples do not depend on what is learned
        columns = batch.obs, batch.actions, batch.returns, batch.discounts, batch.next_obs
        for state, action, reward, discount, next_state in zip(*(c.ravel().tolist() for c in columns), strict=True):
            index, next_index = int(2 * state) + action, int(2 * next_state)
            next_value = max(weights[next_index], weights[next_index + 1]) + bias
            td_error = reward + discount * next_value - weights[index] - bias
            step = td_error / 4
            total, squares = total + step, squares + step * (2 * (weights[index] - truth[index]) + step)
            weights[index] += step
            bias += step * linear
            update_count = next(updates)
            if (squares + 2 * bias * total) / (2 * n) + bias**2 < 1e-3:
                return update_count
        if alpha:
            replay.update_priorities(batch.ids, [abs(td_error) + 1e-6])


def plot_blind_cliffwalk(writer: FigureWriter, max_states: int, runs: int) -> list[list[str]]:
    sizes = range(2, max_states + 1)
    transitions = [2 ** (n + 1) - 2 for n in sizes]
    figure, axes = writer.create_subplots(2)
    rows = [["Median updates; transitions:", *(f"{value:,}" for value in transitions[::-3][::-1])]]
    for axis, features in zip(axes, ("tabular", "linear"), strict=True):
        for name, alpha in ("uniform", 0), ("prioritized", 1):
            updates = [
                [count_updates_to_converge(n, alpha, features == "linear", seed) for seed in range(runs)] for n in sizes
            ]
            low, median, high = np.quantile(updates, [0, 0.5, 1], axis=1)
            axis.loglog(transitions, median, **writer.styles[name])
            axis.fill_between(transitions, low, high, color=writer.styles[name]["color"], alpha=0.14, linewidth=0)
            rows.append([f"{features}, {name}", *(f"{value:,.0f}" for value in median[::-3][::-1])])
        axis.set_title(features.capitalize())
        axis.xaxis.set_major_formatter("{x:,.0f}")
        axis.yaxis.set_major_formatter("{x:,.0f}")
        axis.minorticks_off()
    label_axes(figure, "Transitions in the replay buffer", "Updates to converge")
    writer.add_legend(figure, writer.make_handles(writer.styles))
    writer.save(figure, "blind_cliffwalk")
    return rows


def main(args: Args) -> None:
    if not 2 <= args.max_states <= 16 or args.runs < 1:
        exit_with_error("--max-states must be between 2 and 16, and --runs at least 1")
    args.out.mkdir(parents=True, exist_ok=True)
    writer = FigureWriter(args.out, styles=assign_styles(["prioritized", "uniform"]))
    print(format_markdown_table(plot_figure_1(writer)), end="\n\n")
    print(format_markdown_table(plot_figure_2(writer)), end="\n\n", flush=True)
    print(format_markdown_table(plot_blind_cliffwalk(writer, args.max_states, args.runs)))
    print(f"\nThe figures are in {args.out}")


if __name__ == "__main__":
    run_command(lambda: main(tyro.cli(Args, description=__doc__)))
