"""Sequences and episodes, on hand-computed values. test_replay_transitions.py checks them against the model."""

import numpy as np
import pytest
from reference_replay import (
    EXTRAS,
    add_frame,
    add_random_steps,
    are_batches_equal,
    are_episodes_equal,
    get_all_transitions,
    make_chain_buffer,
)

from dqn_replay import Episode, ReplayBuffer


def make_three_episodes(capacity=20):
    """Frames 1 to 4 lose a life at 2 and terminate, 5 to 7 are truncated, and 8 to 9 are in progress."""
    replay = ReplayBuffer(capacity, (), stack=2)
    for value in range(1, 10):
        add_frame(replay, value, reward=10 * value, terminated=value in (2, 4), first=value in (1, 5, 8))
    return replay


def test_sequence_crosses_life_loss_and_stops_at_episode_end_or_newest_frame():
    sequences = make_three_episodes().get_sequences([1, 6, 8], 4)
    assert sequences.obs.tolist() == [
        [[0, 1], [1, 2], [2, 3], [3, 4], [0, 0]],
        [[5, 6], [6, 7], [0, 0], [0, 0], [0, 0]],
        [[0, 8], [8, 9], [0, 0], [0, 0], [0, 0]],
    ]
    assert sequences.actions.tolist() == [[2, 3, 4, 0], [7, 0, 0, 0], [9, 0, 0, 0]]
    assert np.array_equal(sequences.rewards, 10 * sequences.actions)
    assert sequences.terminated.tolist() == [[1, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert sequences.mask.tolist() == [[1, 1, 1, 0], [1, 0, 0, 0], [1, 0, 0, 0]]
    assert [field.dtype for field in sequences] == ["uint8", "int64", "float32", "bool", "bool"]


def test_sequence_includes_steps_with_incomplete_returns_and_may_exceed_capacity():
    replay = make_chain_buffer(13, capacity=8, n_step=3)
    assert replay.ids().tolist() == [6, 7, 8, 9, 10]
    assert replay.get_sequences([6], 20).obs[0, :, 0, 0].tolist() == [*range(5, 13), *[0] * 13]
    assert replay.get_sequences([], 2).obs.shape == (0, 3, 1, 3)


def test_burn_in_crosses_life_loss_and_stops_at_episode_start():
    sequences = make_three_episodes().get_sequences([1, 3, 6, 8], 2, burn_in=2)
    assert sequences.obs.tolist() == [
        [[0, 0], [0, 0], [0, 1], [1, 2], [2, 3]],
        [[0, 1], [1, 2], [2, 3], [3, 4], [0, 0]],
        [[0, 0], [0, 5], [5, 6], [6, 7], [0, 0]],
        [[0, 0], [0, 0], [0, 8], [8, 9], [0, 0]],
    ]
    assert sequences.actions.tolist() == [[0, 0, 2, 3], [2, 3, 4, 0], [0, 6, 7, 0], [0, 0, 9, 0]]
    assert np.array_equal(sequences.rewards, 10 * sequences.actions)
    assert sequences.terminated.tolist() == [[0, 0, 1, 0], [1, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert sequences.mask.tolist() == [[0, 0, 1, 1], [1, 1, 1, 0], [0, 1, 1, 0], [0, 0, 1, 0]]


def test_burn_in_stops_at_partly_evicted_stack_and_may_exceed_capacity():
    replay = make_chain_buffer(13, capacity=8, stack=3)  # frames 5 to 12 are stored
    sequences = replay.get_sequences([10], 1, burn_in=20)
    assert sequences.actions.tolist() == [[*[0] * 18, 8, 9, 10]]
    assert sequences.obs[0, 17:, :, 0].tolist() == [[0, 0, 0], [5, 6, 7], [6, 7, 8], [7, 8, 9], [8, 9, 10]]
    assert replay.get_sequences([], 2, burn_in=4).obs.shape == (0, 7, 3, 3)


def test_burn_in_includes_transitions_with_priority_zero():
    replay = make_chain_buffer(5)
    replay.update_priorities([2, 3], [0, 0])
    assert replay.get_sequences([4], 1, burn_in=3).actions.tolist() == [[1, 2, 3, 4]]


def test_episodes_report_their_endings():
    terminated, truncated, in_progress = make_three_episodes().iterate_episodes()
    assert are_episodes_equal(
        terminated, Episode([1, 2, 3, 4], [2, 3, 4], [20, 30, 40], [1, 0, 1], [0, 0, 0], True, {})
    )
    assert are_episodes_equal(truncated, Episode([5, 6, 7], [6, 7], [60, 70], [0, 0], [0, 1], True, {}))
    assert are_episodes_equal(in_progress, Episode([8, 9], [9], [90], [0], [0], False, {}))


def test_partly_evicted_episode_is_incomplete():
    episode = next(make_three_episodes(capacity=7).iterate_episodes())
    assert are_episodes_equal(episode, Episode([3, 4], [4], [40], [1], [0], False, {}))


def test_empty_buffer_has_no_episodes():
    assert list(ReplayBuffer(5).iterate_episodes()) == []


def test_eviction_during_iteration_raises():
    replay = make_three_episodes(capacity=9)
    episodes = replay.iterate_episodes()
    add_frame(replay, 10)
    with pytest.raises(RuntimeError, match="evicted by an add during iterate_episodes"):
        next(episodes)


@pytest.mark.parametrize("form", ["next step", "same step"])
def test_episode_round_trip_preserves_transitions(form):
    source, destination = (ReplayBuffer(300, (5, 3), stack=3, n_step=2, extras=EXTRAS) for _ in range(2))
    list(add_random_steps(source, source, np.random.default_rng(0), 100, [form]))
    episodes = [episode for episode in source.iterate_episodes() if episode.complete]
    assert len(episodes) > 5
    for episode in episodes:
        destination.add_episode(episode)
    assert all(are_episodes_equal(*pair) for pair in zip(destination.iterate_episodes(), episodes, strict=True))
    expected = source.get(source.ids()[: len(destination)])
    assert are_batches_equal(get_all_transitions(destination)[:6], expected[:6])
