"""tools/paper_figures.py against the papers' values."""

import numpy as np
import pytest

from dqn_tools import paper_figures
from dqn_tools.compare import plots


@pytest.mark.parametrize(("actions", "bias"), [(2, 0.564), (8, 1.424), (64, 2.344), (1024, 3.248)])
def test_estimator_bias(actions, bias):
    assert paper_figures.compute_estimator_errors(actions) == pytest.approx((bias, 0), abs=0.03)


def test_fit_errors_match_paper():
    means = [np.mean(paper_figures.compute_fit_errors(truth, degree)[1:], 1) for _, truth, degree in paper_figures.FITS]
    assert np.ravel(means) == pytest.approx([0.612, -0.021, 0.473, 0.016, 3.349, -0.016], abs=0.001)


def test_cliffwalk_values_satisfy_bellman_equation():
    replay = paper_figures.make_cliffwalk_replay(5, 1, np.random.default_rng(0))
    batch = replay.sample(len(replay))  # stratified, so each transition once
    assert (len(set(batch.ids)), batch.returns.sum()) == (2**6 - 2, 1)
    values = np.reshape(paper_figures.compute_true_values(5), (5, 2))
    assert values.ravel() == pytest.approx([0.8**4, 0, 0, 0.8**3, 0.8**2, 0, 0, 0.8, 1, 0])
    states, next_states = (obs.ravel().astype(int) for obs in (batch.obs, batch.next_obs))
    assert batch.returns + batch.discounts * values[next_states].max(1) == pytest.approx(values[states, batch.actions])


@pytest.mark.parametrize("linear", [False, True])
def test_prioritization_reduces_update_count(linear):
    medians = [
        np.median([paper_figures.count_updates_to_converge(9, a, linear, seed) for seed in range(5)]) for a in (0, 1)
    ]
    assert medians[0] > 3 * medians[1] > 3 * 9


def test_main_saves_three_figures(capsys, monkeypatch):
    legend_counts = {}
    monkeypatch.setattr(
        plots, "save_figure", lambda figure, path: legend_counts.update({path.name: len(figure.legends)})
    )
    paper_figures.main(paper_figures.Args(max_states=4, runs=2))
    assert legend_counts == {"double_dqn_figure_1": 1, "double_dqn_figure_2": 1, "blind_cliffwalk": 1}
    assert "+3.349" in capsys.readouterr().out
