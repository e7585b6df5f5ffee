"""The sum-tree, and prioritized sampling on top of it."""

import numpy as np
import pytest
from reference_replay import add_frame, get_all_transitions, make_chain_buffer

from dqn_replay import SumTree


def measure_frequencies(replay, sample_count=200_000):
    return np.bincount(replay.sample(sample_count).ids) / sample_count


@pytest.mark.parametrize("capacity", [1, 2, 7, 8, 9, 64, 65, 1000, 4097])
def test_tree_matches_cumulative_sum(capacity):
    rng, tree, leaves = np.random.default_rng(capacity), SumTree(capacity), np.zeros(capacity)
    for _ in range(50):
        indices, values = rng.integers(capacity, size=20), rng.integers(4, size=20)
        tree.set(indices, values)
        for index, value in zip(indices, values, strict=True):
            leaves[index] = value
        assert np.array_equal(tree.get(np.arange(capacity)), leaves)
        assert tree.total == leaves.sum()
        if tree.total:
            queries = np.arange(0, tree.total, 0.5)
            assert np.array_equal(tree.find(queries), np.searchsorted(leaves.cumsum(), queries, side="right"))


def test_boundary_queries_find_only_positive_leaves():
    tree = SumTree(5)
    tree.set(range(5), [0, 1, 0, 2, 0])
    assert tree.find([0, 1, np.nextafter(3, 0), 3]).tolist() == [1, 3, 3, 3]


def test_rounding_error_does_not_accumulate():
    rng, tree = np.random.default_rng(0), SumTree(1000)
    for _ in range(1000):
        tree.set(rng.integers(1000, size=1000), 10 ** rng.uniform(-8, 8, 1000) * rng.integers(2, size=1000))
        assert tree.get(tree.find([0, np.nextafter(tree.total, 0), tree.total])).all()
    tree.set(range(1000), 1e-8 * (np.arange(1000) == 617))
    assert tree.total == 1e-8
    assert set(tree.find(np.linspace(0, 1e-8, 50))) == {617}


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_frequencies_follow_priority_to_the_power_alpha(alpha):
    replay, priorities = make_chain_buffer(6, alpha=alpha), np.array([1, 2, 3, 10, 0.1])
    replay.update_priorities(range(1, 6), priorities)
    counts = np.bincount(np.concatenate([replay.sample(3).ids for _ in range(20_000)]))[1:]
    expected = 60_000 * priorities**alpha / (priorities**alpha).sum()
    assert (abs(counts - expected) < 4 * np.sqrt(expected)).all()


def test_prioritized_sampling_is_stratified():
    assert make_chain_buffer(33).sample(32).ids.tolist() == list(range(1, 33))


def test_weights_are_normalized_by_batch_maximum():
    replay = make_chain_buffer(4)
    replay.update_priorities([1, 2, 3], [1, 4, 16])
    batches = [replay.sample(2, beta=0.5) for _ in range(200)]
    weights = {tuple(batch.ids): batch.weights.tolist() for batch in batches}
    assert weights == {(1, 3): [1, 0.25], (2, 3): [1, 0.5], (3, 3): [1, 1]}
    assert set(make_chain_buffer(9, alpha=0).sample(50, beta=1).weights) == {1}


def test_new_transition_gets_maximum_priority():
    replay = make_chain_buffer(3, capacity=10, alpha=0.5)
    replay.update_priorities([1], [36])
    replay.update_priorities([1], [9])
    add_frame(replay, 3)
    assert measure_frequencies(replay) == pytest.approx([0, 0.3, 0.1, 0.6], abs=1e-4)


@pytest.mark.parametrize("alpha", [0, 1])
def test_zero_priority_is_never_sampled(alpha):
    replay = make_chain_buffer(3, alpha=alpha)
    replay.update_priorities([1], [0])
    assert measure_frequencies(replay).tolist() == [0, 0, 1]
    replay.update_priorities([2], [0])
    with pytest.raises(ValueError, match="all priorities are 0"):
        replay.sample(1)
    replay.update_priorities([1], [5])
    assert measure_frequencies(replay).tolist() == [0, 1]


@pytest.mark.parametrize(("added", "evicted"), [(8, 7), (1, 2)])
def test_evicted_ids_are_ignored(added, evicted):
    replay = make_chain_buffer(8, stack=2)
    ids = get_all_transitions(replay).ids
    for value in range(8, 8 + added):
        add_frame(replay, value)
    assert replay.update_priorities(ids[:evicted], [1e6] * evicted) == evicted
    add_frame(replay, 99)
    frequencies = measure_frequencies(replay)
    assert frequencies[frequencies > 0] == pytest.approx([1 / 6] * 6, abs=1e-4)


def test_last_duplicate_id_takes_effect():
    replay = make_chain_buffer(3)
    assert replay.update_priorities([1, 2, 1], [100, 1, 3]) == 0
    assert measure_frequencies(replay) == pytest.approx([0, 0.75, 0.25], abs=1e-4)
