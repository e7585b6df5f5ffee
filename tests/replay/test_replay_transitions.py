"""Which transitions the buffer contains, and their values."""

import pickle

import numpy as np
import pytest
from reference_replay import (
    EXTRAS,
    CheckedBuffer,
    add_frame,
    add_random_steps,
    are_batches_equal,
    generate_steps,
    get_all_transitions,
    make_chain_buffer,
)

from dqn_replay import Batch, ReplayBuffer

FORMS = ["next step", "same step", "transitions", "episodes"]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("forms", [FORMS[:1], FORMS[1:2], FORMS[2:3], FORMS[:3], FORMS[::3]], ids=" + ".join)
def test_buffer_matches_reference_model(forms, seed):
    rng = np.random.default_rng([seed, *map(len, forms), ord(forms[0][0])])
    stack, n_step, num_envs = rng.integers(1, [6, 6, 2 if "episodes" in forms else 4])
    capacity = num_envs * (stack + n_step) + rng.choice([0, 1, 7, 30])
    options = {"stack": stack, "n_step": n_step, "num_envs": num_envs, "gamma": 0.9, "alpha": seed % 4 / 3}
    if seed % 5 == 0:
        options |= {"dtype": "float32", "action_shape": (2, 3), "action_dtype": "float32", "reward_shape": (2,)}
    if seed % 5 == 1:
        options["dtype"] = "bool"
    if seed % 3 == 0 and "transitions" not in forms:
        options["extras"] = EXTRAS
    largest = (70, 61) if forms == ["next step"] else (20, 13)
    model = CheckedBuffer(capacity, [(), (3,), (8,), (7, 11), largest][rng.integers(5)], **options)
    for _ in add_random_steps(model, model.replay, rng, 25 if "episodes" in forms else 60, forms):
        if rng.random() < 0.05:
            model.replay = pickle.loads(pickle.dumps(model.replay))
        overrides = {"n_step": rng.integers(n_step) + 1, "gamma": rng.choice([0, 0.7, 1])} if rng.integers(2) else {}
        model.check(sequences=bool(rng.integers(2)), **overrides)
        if rng.random() < 0.15:
            model.check_sequences(rng.integers(1, 12), burn_in=rng.choice([0, 0, 1, 2, 4, 9]))
            model.check_episodes()


@pytest.mark.parametrize("size", [*range(1, 20), 2040, 2048, 2049, 2111, 4100, 7056])
def test_codec_preserves_single_byte_change_at_any_offset(size):
    positions = range(size) if size < 20 else [*range(0, size, 7), *range(size - 70, size)]
    frames = np.full((len(positions) + 1, size), 9, np.uint8)
    frames[1 + np.arange(len(positions)), positions] = 200
    replay = ReplayBuffer(len(frames), (size,), alpha=1)
    for t, frame in enumerate(frames):
        replay.add(frame[None], [0], [0], [False], [t == 0])
    batch = replay.sample(2 * len(replay))
    assert np.array_equal(batch.next_obs[:, 0], frames[batch.ids])


@pytest.mark.parametrize(
    ("terminated", "discounts"), [(False, [0.125, 0.125, 0.125, 0.25, 0.5]), (True, [0.125, 0.125, 0, 0, 0])]
)
def test_n_step_return_stops_at_episode_end(terminated, discounts):
    replay = make_chain_buffer(1, capacity=20, n_step=3, gamma=0.5)
    for value, reward in enumerate([1, 2, 4, 8, 16], 1):
        add_frame(replay, value, reward, terminated and reward == 16)
    add_frame(replay, 100, reward=1000, first=True)
    add_frame(replay, 101, reward=1000)
    transitions = get_all_transitions(replay)
    assert transitions.returns.tolist() == [3, 6, 12, 16, 16]
    assert transitions.discounts.tolist() == discounts
    assert transitions.next_obs[:, 0, 0].tolist() == [3, 4, 5, 5, 5]


def test_n_step_and_gamma_override_applies_to_one_call():
    replay = make_chain_buffer(1, capacity=20, n_step=3, gamma=0.5)
    for value, reward in enumerate([1, 2, 4, 8], 1):
        add_frame(replay, value, reward, terminated=value == 4)
    batch = replay.get(replay.ids(), n_step=2, gamma=0.25)
    assert batch.returns.tolist() == [1.5, 3, 6, 8]
    assert batch.discounts.tolist() == [0.0625, 0.0625, 0, 0]
    assert batch.next_obs[:, 0, 0].tolist() == [2, 3, 4, 4]
    assert get_all_transitions(replay).returns.tolist() == [3, 6, 8, 8]


def test_per_step_returns_are_zero_after_window():
    replay = make_chain_buffer(1, capacity=20, n_step=3, gamma=0.5)
    for value, reward in enumerate([1, 2, 4, 8], 1):
        add_frame(replay, value, reward, terminated=value == 4)
    replay.update_priorities([1, 2, 3, 4], [1, 0, 4, 0])
    batch = Batch(*(np.full_like(column, 7) for column in replay.sample(5, sequences=True)))
    replay.sample(5, beta=1, out=batch, sequences=True)
    assert batch.ids.tolist() == [1, 3, 3, 3, 3]
    assert batch.actions[:2].tolist() == [[1, 2, 3], [3, 4, 0]]
    assert batch.returns[:2].tolist() == [[3, 4, 4], [8, 8, 0]]
    assert batch.discounts[:2].tolist() == [[0.125, 0.25, 0.5], [0, 0, 0]]
    assert batch.weights[:2].tolist() == [[1, 1, 1], [0.25, 0.25, 0]]
    with pytest.raises(ValueError, match=r"out.actions must have shape \(5, 3\)"):
        replay.sample(5, out=replay.sample(5), sequences=True)
    with pytest.raises(TypeError, match="sequences must be True or False"):
        replay.sample(5, sequences=3)


def test_truncation_bootstraps_from_final_frame():
    replay = ReplayBuffer(20, (3,), gamma=0.9, seed=0)
    for t in range(12):
        add_frame(replay, t % 6, reward=1, first=t % 6 == 0)
    transitions = get_all_transitions(replay)
    assert transitions.next_obs[:, 0, 0].tolist() == [1, 2, 3, 4, 5] * 2
    assert transitions.returns / (1 - transitions.discounts) == pytest.approx(10)


def test_life_loss_ends_return_and_reset_clears_stack():
    replay = ReplayBuffer(20, (3,), stack=3, n_step=2, gamma=0.5, seed=0)
    for value in range(1, 7):
        add_frame(replay, value, reward=1, terminated=value in (2, 6), first=value in (1, 5))
    transitions = get_all_transitions(replay)
    assert transitions.obs[..., 0].tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 5]]
    assert transitions.returns.tolist() == [1, 1.5, 1, 1]
    assert transitions.discounts.tolist() == [0, 0.25, 0.5, 0]


def test_no_transition_crosses_write_cursor():
    for frames in range(8, 21):
        transitions = get_all_transitions(make_chain_buffer(frames, capacity=8, stack=2, n_step=3))
        assert transitions.ids.tolist() == list(range(max(frames - 6, 1) if frames > 8 else 1, frames - 2))
        assert np.array_equal(transitions.obs[:, 1, 0], transitions.ids - 1)
        assert np.array_equal(transitions.next_obs[..., 0], transitions.ids[:, None] + [1, 2])


def test_batch_view_outlives_later_samples_and_buffer():
    replay = make_chain_buffer(50)
    view = replay.sample(16).obs[3:]
    before = view.copy()
    for size in 16, 16, 5, 16:
        replay.sample(size)
    del replay
    assert np.array_equal(view, before)


@pytest.mark.parametrize("dtype", ["uint8", "bool", "float32"])
@pytest.mark.parametrize("stack", [1, 2, 3, 4])
@pytest.mark.parametrize("channels_last", [False, True])
def test_out_matches_allocated_batch(dtype, stack, channels_last):
    buffers = [ReplayBuffer(40, (9, 5), dtype, stack=stack, num_envs=2, seed=3) for _ in range(2)]
    for step in generate_steps(buffers[0], np.random.default_rng(0), 30):
        for replay in buffers:
            replay.add(*step)
    expected = buffers[0].sample(8)
    out = Batch(*map(np.zeros_like, expected))
    if channels_last:
        obs, next_obs = np.zeros((2, 8, 9, 5, stack), dtype).transpose(0, 1, 4, 2, 3)
        out = out._replace(obs=obs, next_obs=next_obs)
    assert buffers[1].sample(8, out=out) is out
    assert are_batches_equal(out, expected)
    assert buffers[1].get(expected.ids[::-1], out=out) is out
    assert are_batches_equal(out, [column[::-1] for column in expected])
    assert [column.dtype for column in expected] == [dtype, dtype, "int64", "float32", "float32", "float32", "int64"]


@pytest.mark.parametrize(
    "layout",
    [np.asfortranarray, lambda x: np.stack([x, x], 1)[:, -1], lambda x: x[::-1, ::-1].copy()[::-1, ::-1]],
)
@pytest.mark.parametrize("reward_dtype", ["int8", "int32", "float16", "float64", ">f4", "bool"])
def test_add_accepts_any_strides_and_reward_dtypes(layout, reward_dtype):
    frames = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    replay = ReplayBuffer(8, (3, 4), num_envs=2, seed=0)
    for first in True, False:
        replay.add(layout(frames), np.int32([5, 6]), np.array([0, 1], reward_dtype), [False] * 2, [first] * 2)
    transitions = get_all_transitions(replay)
    assert np.array_equal(transitions.obs[:, 0], frames)
    assert (transitions.actions.tolist(), transitions.returns.tolist()) == ([5, 6], [0, 1])


def test_incompressible_frame_overhead_is_under_2_percent():
    frames = np.random.default_rng(0).integers(256, size=(7, 4, 84, 84), dtype=np.uint8)
    replay, all_false = ReplayBuffer(8000, stack=4, num_envs=4), np.zeros(4, bool)
    for t in range(6000):
        replay.add(frames[t % 7], [0] * 4, all_false, all_false, all_false | (t == 0))
        if t >= 2000:
            assert 1 <= replay.nbytes / (8000 * 84 * 84) <= 1.02


def test_memory_is_released_when_compression_improves():
    noise = np.random.default_rng(0).integers(256, size=(2, 1, 84, 84), dtype=np.uint8)
    replay = ReplayBuffer(1000)
    for t in range(3000):
        replay.add(noise[t % 2 if t < 1000 else 0], [0], [0], [False], [t == 0])
    assert replay.nbytes < 120_000


def test_get_accepts_any_order_and_preserves_random_state():
    replay = make_chain_buffer(100, stack=2)
    replay.update_priorities([7, 9], [0, 50])
    ids = [99, 7, 7, *range(60, 0, -1)]
    transitions = replay.get(ids)
    assert transitions.ids.tolist() == transitions.actions.tolist() == transitions.next_obs[:, 1, 0].tolist() == ids
    assert set(transitions.weights) == {1}
    assert replay.get([]).obs.shape == (0, 2, 3)
    control = make_chain_buffer(100, stack=2)
    control.update_priorities([7, 9], [0, 50])
    assert are_batches_equal(replay.sample(8), control.sample(8))


def test_extras_across_same_step_reset():
    replay = ReplayBuffer(20, (), n_step=2, extras={"x": ((), "int64")})
    for x in 10, 11, 12:
        replay.add(np.uint8([x]), [0], [0], [False], [x == 10], extras={"x": [x]})
    final = {"final_frames": np.uint8([13]), "final_extras": {"x": [13]}}
    replay.add(np.uint8([20]), [0], [0], [False], [True], extras={"x": [20]}, **final)
    replay.add(np.uint8([21]), [0], [0], [True], [False], extras={"x": [21]})
    x = replay.get_extras(replay.ids())["x"]
    assert x.at_obs.tolist() == get_all_transitions(replay).obs[:, 0].tolist() == [10, 11, 12, 20]
    assert x.at_action.tolist() == [11, 12, 13, 21]
    assert x.at_next_obs.tolist() == get_all_transitions(replay).next_obs[:, 0].tolist() == [12, 13, 13, 21]


def test_gymnasium_same_step_autoreset():
    gym = pytest.importorskip("gymnasium")
    options = {"vector_kwargs": {"autoreset_mode": "SameStep"}, "max_episode_steps": 15}
    envs = gym.make_vec("CartPole-v1", 3, vectorization_mode="sync", **options)
    envs.action_space.seed(0)
    replay = ReplayBuffer(1000, (4,), "float32", num_envs=3, gamma=1)
    obs, _ = envs.reset(seed=0)
    replay.add(obs, [0] * 3, [0] * 3, [False] * 3, [True] * 3)
    expected_transitions = []
    for _ in range(100):
        before = obs
        obs, rewards, terminated, truncated, info = envs.step(actions := envs.action_space.sample())
        replay.add(obs, actions, rewards, terminated, terminated | truncated, final_frames=info.get("final_obs"))
        for e in range(3):
            after = info["final_obs"][e] if terminated[e] or truncated[e] else obs[e]
            expected_transitions.append((before[e][None], after[None], actions[e], rewards[e], not terminated[e]))
    assert are_batches_equal(get_all_transitions(replay)[:5], list(zip(*expected_transitions, strict=True)))
    assert 0 < (get_all_transitions(replay).discounts == 0).sum() < 20


@pytest.mark.parametrize("padding", [np.zeros_like, np.copy])
def test_add_transitions_stores_only_new_frames(padding):
    screen = np.random.default_rng(0).integers(256, size=(84, 84), dtype=np.uint8)
    replay = ReplayBuffer(2000, stack=4)
    for t in range(6000):
        if t % 20 == 0:
            obs = np.stack([padding(screen)] * 3 + [screen])
        screen[0, 0] = t % 256
        next_obs = np.concatenate([obs[1:], [screen]])
        replay.add_transitions(obs[None], [0], [0], next_obs[None], [t % 20 == 19], [False])
        obs = next_obs
    assert replay.nbytes / 2000 < 100


def test_oldest_frame_survives_reuse_of_pages():
    """For some of these capacities, a page fills just when the last frame of another becomes the oldest."""
    steps = np.arange(200)
    frames = np.zeros((200, 64), np.uint8)
    frames[:, 0], frames[:, 8] = steps, steps // 50  # each delta relies on the keyframe for the second
    for capacity in range(50, 75):
        replay = ReplayBuffer(capacity, (64,))
        for step in steps:
            replay.add(frames[[step]], [0], [0], [False], [step == 0])
            if step >= capacity:
                oldest_step = step - capacity + 1
                assert np.array_equal(replay.get([oldest_step + 1]).obs[0, 0], frames[oldest_step])


def test_outlier_keyframe_is_replaced():
    """After a flash, each delta is large, and none is larger than those before it."""
    replay = ReplayBuffer(100_000)
    frame = np.ones((1, 84, 84), np.uint8)
    flash = frame.copy()
    flash[:, :42] = 255
    for step in range(200):
        replay.add(frame if step else flash, [0], [0], [False], [step == 0])
    assert replay.nbytes < 12 * frame.nbytes
