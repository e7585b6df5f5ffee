"""Invalid input raises an error that names the argument, and leaves the buffer unchanged."""

import pickle

import numpy as np
import pytest
from reference_replay import add_frame, are_batches_equal, make_chain_buffer

from dqn_replay import Episode, ReplayBuffer, SumTree

INPUT_ERRORS = (TypeError, ValueError)
INVALID_CONFIGS = {
    "capacity": [0, -1, 1, 1e6, "9", 10**12, 10**18, 10**30],
    "frame_shape": [84, (0, 3), (-1,), (2**20, 2**20), (1,) * 9, (2.5,)],
    "dtype": ["int16", "nonsense", object()],
    "stack": [0, 2**40, None],
    "num_envs": [0, -3],
    "n_step": [0, 1.5],
    "gamma": [-0.1, 1.1, float("nan"), "high"],
    "alpha": [-1, float("inf")],
    "seed": [-1, 0.5],
    "action_shape": [(0,), None],
    "action_dtype": ["uint8", "complex64"],
    "reward_shape": [(0,), 2],
    "extras": [
        ["x"],
        {1: ((), "bool")},
        {"": ((), "bool")},
        {"\ud800é": ((), "bool")},
        {"x": "bool"},
        {"x": (3, "bool")},
        {"x": ((0,), "bool")},
        {"x": ((), "float16")},
        {str(name): ((), "bool") for name in range(65)},
    ],
}
VALID_STEP = {
    "frames": np.ones((2, 3), np.float32),
    "actions": [[0.5], [1]],
    "rewards": [1, 2],
    "terminated": [False, False],
    "first": [False, False],
}
INVALID_STEPS = {
    "frames": [np.ones((2, 4), np.float32), np.ones((2, 3)), np.float32([[0, 0, 0], [0, np.nan, 0]]), None],
    "actions": [[1, 2], [[0], [np.inf]], [["a"], ["b"]], [[1], [1, 2]]],
    "rewards": [[0, np.nan], [0, 1e300], [1j, 0], 1.0, [1, 2, 3]],
    "terminated": [[0.5, 0], [True], None],
    "first": [[2, 0], [[True, True]]],
    "extras": [{"x": [1, 2]}, [1, 2]],
    "final_extras": [{}],
}
FRAME = np.ones(3, np.float32)
VALID_RESET = VALID_STEP | {
    "first": [False, True],
    "final_frames": [None, FRAME],
    "extras": {"x": [1, 2], "y": np.uint8([1, 2])},
}
INVALID_RESETS = {
    "first": [[False, False]],
    "rewards": [[0, np.nan]],
    "final_frames": [
        [FRAME],
        [None, FRAME[1:]],
        [None, np.ones(3)],
        [None, FRAME * np.nan],
        3,
        np.array(3),
        {1: FRAME},
    ],
    "extras": [None, {"x": [1, 2]}, {"x": [1, 2], "y": [1, 300]}, {"x": [0.5, 2], "y": np.uint8([1, 2])}],
    "final_extras": [{"z": [1, 2]}, {"x": [1]}, 3],
}
STACKS = np.ones((2, 1, 3), np.float32)
VALID_TRANSITIONS = {"obs": 2 * STACKS, "next_obs": STACKS, "truncated": [False, True]} | {
    name: VALID_STEP[name] for name in ("actions", "rewards", "terminated")
}
INVALID_TRANSITIONS = {
    "obs": [STACKS[:, 0], STACKS.astype(float), STACKS * np.inf],
    "next_obs": [STACKS[:1], STACKS * np.float32([1, np.nan])[:, None, None]],
    "actions": [[[0], [np.nan]]],
    "rewards": [[0, np.inf]],
    "truncated": [[0, 1]],
}
FRAMES = np.ones((3, 3), np.float32)
VALID_EPISODE = Episode(FRAMES, [0, 1], [1, 2], [False, False], [False, True], extras={"x": [1, 2, 3]})
INVALID_EPISODES = {
    "frames": [FRAMES[:1], FRAMES[:, :2], FRAMES.astype(float), FRAMES * np.float32([[1], [1], [np.nan]]), None],
    "actions": [[0, 1, 2], [0, np.inf]],
    "rewards": [[1], [1, np.nan]],
    "terminated": [[0, 1], [True]],
    "truncated": [[True, False], True],
    "extras": [None, {"x": [1, 2]}, {"x": [1, 2, 3], "y": [1, 2, 3]}],
}


def expand_cases(table):
    return [(name, value) for name, values in table.items() for value in values]


def make_vector_buffer(with_extras=False):
    options = {"num_envs": 2, "alpha": 1, "seed": 0, "action_shape": (1,), "action_dtype": "float32"}
    replay = ReplayBuffer(
        8, (3,), "float32", **options, extras={"x": ((), "int64"), "y": ((), "uint8")} if with_extras else None
    )
    for t in range(6):
        extras = VALID_RESET["extras"] if with_extras else None
        replay.add(**VALID_STEP | {"first": [t == 0] * 2, "rewards": [t, -t]}, extras=extras)
    return replay


def assert_rejected(call, name, with_extras=False):
    replay = make_vector_buffer(with_extras)
    before = pickle.dumps(replay)
    with pytest.raises(INPUT_ERRORS, match=name):
        call(replay)
    assert pickle.dumps(replay) == before


@pytest.mark.parametrize(("name", "value"), expand_cases(INVALID_CONFIGS))
def test_invalid_config(name, value):
    with pytest.raises(INPUT_ERRORS, match=f"^{name}"):
        ReplayBuffer(**{"capacity": 100, name: value})


@pytest.mark.parametrize(("name", "value"), expand_cases(INVALID_STEPS))
def test_invalid_add(name, value):
    assert_rejected(lambda replay: replay.add(**VALID_STEP | {name: value}), f"^{name}")


@pytest.mark.parametrize(
    ("name", "value"),
    expand_cases(
        {
            "ids": [[6, -1, 8], [6, 12, 8], [6.0, 7.0, 8.0], [[6, 7, 8]]],
            "priorities": [[9, np.nan, 2], [9, np.inf, 2], [9, -1, 2], [9, 1e308, 2], [9, 2], 1],
        }
    ),
)
def test_invalid_priorities(name, value):
    arguments = {"ids": [6, 7, 8], "priorities": [9, 9, 9], name: value}
    assert_rejected(lambda replay: replay.update_priorities(**arguments), f"^{name}")


@pytest.mark.parametrize(
    ("name", "value"),
    expand_cases({"batch_size": [0, -1, 2.0, 10**12], "beta": [-1, 2, np.nan, None], "out": [[], (1, 2)]}),
)
def test_invalid_sample(name, value):
    assert_rejected(lambda replay: replay.sample(**{"batch_size": 4, name: value}), f"^{name}")


@pytest.mark.parametrize("field", ["obs", "next_obs", "actions", "returns", "discounts", "weights", "ids"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda x: x.astype(np.float64),
        lambda x: x[1:],
        lambda x: np.repeat(x, 2, axis=0)[::2],
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape),
        lambda x: x.tolist(),
    ],
)
def test_out_is_never_converted(field, corrupt):
    out = make_vector_buffer().sample(4)
    out = out._replace(**{field: corrupt(getattr(out, field))})
    assert_rejected(lambda replay: replay.sample(4, out=out), f"^out.{field}")


def test_out_arrays_may_be_adjacent_but_not_overlap():
    out = make_vector_buffer().sample(4)
    memory = np.zeros(8, np.float32)
    assert_rejected(
        lambda replay: replay.sample(4, out=out._replace(next_obs=out.obs)), "^out.next_obs must not overlap out.obs"
    )
    overlapping = out._replace(returns=memory[3:7], weights=memory[:4])
    assert_rejected(lambda replay: replay.sample(4, out=overlapping), "^out.weights must not overlap out.returns")
    assert_rejected(lambda replay: replay.get([6] * 4, out=overlapping), "^out.weights must not overlap out.returns")
    assert are_batches_equal(
        make_vector_buffer().sample(4, out=out._replace(returns=memory[4:], weights=memory[:4])), out
    )


@pytest.mark.parametrize(("name", "value"), expand_cases(INVALID_RESETS))
def test_invalid_reset_or_extras(name, value):
    assert_rejected(lambda replay: replay.add(**VALID_RESET | {name: value}), f"^{name}", with_extras=True)


@pytest.mark.parametrize(("name", "value"), expand_cases(INVALID_TRANSITIONS))
def test_invalid_transitions(name, value):
    assert_rejected(lambda replay: replay.add_transitions(**VALID_TRANSITIONS | {name: value}), f"^{name}")


def test_add_transitions_rejects_buffer_with_extras():
    assert_rejected(lambda replay: replay.add_transitions(**VALID_TRANSITIONS), "extras: use add", with_extras=True)


@pytest.mark.parametrize("method", ["get", "get_extras", "get_sequences"])
@pytest.mark.parametrize("ids", [[6, -1], [6, 12], [6, 3], [6, 4], [6.0], [[6]], 6])
def test_invalid_ids(method, ids):
    arguments = (ids, 2) if method == "get_sequences" else (ids,)
    assert_rejected(lambda replay: getattr(replay, method)(*arguments), "^ids", with_extras=True)


@pytest.mark.parametrize(
    ("name", "value"),
    expand_cases({"n_step": [0, 2, 1.0], "gamma": [-0.1, 1.1, np.nan, "high"], "num_threads": [0, 1025, 2.0, None]}),
)
def test_invalid_batch_option(name, value):
    assert_rejected(lambda replay: replay.sample(4, **{name: value}), f"^{name} must")
    assert_rejected(lambda replay: replay.get([6], **{name: value}), f"^{name} must")


def test_invalid_get_extras_n_step():
    assert_rejected(lambda replay: replay.get_extras([6], n_step=2), "^n_step must be between 1 and 1", True)


@pytest.mark.parametrize("seed", [-1, 0.5, 2**64])
def test_invalid_reseed(seed):
    assert_rejected(lambda replay: replay.reseed(seed), "^seed")


@pytest.mark.parametrize(
    ("name", "value"), expand_cases({"length": [0, -1, 2.0, None, 10**12], "out": [[], (1, 2)], "num_threads": [0]})
)
def test_invalid_get_sequences(name, value):
    assert_rejected(lambda replay: replay.get_sequences(**{"ids": [6], "length": 2, name: value}), f"^{name} must")


@pytest.mark.parametrize("burn_in", [-1, 2**24 + 1, 2.0, None, "2"])
def test_invalid_burn_in(burn_in):
    message = "^burn_in must be (an integer|between 0 and 16777216), got"
    assert_rejected(lambda replay: replay.get_sequences([6], 2, burn_in=burn_in), message)


def test_sequences_out_must_include_burn_in_steps():
    out = make_vector_buffer().get_sequences([6], 2)
    assert_rejected(
        lambda replay: replay.get_sequences([6], 2, burn_in=3, out=out), r"^out.obs must have shape \(1, 6,"
    )


@pytest.mark.parametrize("field", ["obs", "actions", "rewards", "terminated", "mask"])
def test_invalid_sequences_out(field):
    out = make_vector_buffer().get_sequences([6, 7], 2)
    array = getattr(out, field)
    for invalid_array in array[:, 1:], array.astype(np.int16), array[::-1]:
        invalid_out = out._replace(**{field: invalid_array})
        assert_rejected(lambda replay, out=invalid_out: replay.get_sequences([6, 7], 2, out=out), f"^out.{field}")


def test_sequences_out_must_not_overlap():
    out = make_vector_buffer().get_sequences([6], 2)
    out = out._replace(mask=out.terminated)
    assert_rejected(lambda replay: replay.get_sequences([6], 2, out=out), "^out.mask must not overlap out.terminated")


def test_batch_larger_than_memory_is_rejected():
    assert_rejected(lambda replay: replay.get_sequences([6] * 100_000, 2**24), "^obs .* exceeds physical memory")


@pytest.mark.parametrize(("name", "value"), expand_cases(INVALID_EPISODES))
def test_invalid_episode(name, value):
    replay = ReplayBuffer(8, (3,), "float32", action_dtype="float32", extras={"x": ((), "int64")})
    replay.add_episode(VALID_EPISODE)
    before = pickle.dumps(replay)
    with pytest.raises(INPUT_ERRORS, match=rf"^(episode\.)?{name}"):
        replay.add_episode(VALID_EPISODE._replace(**{name: value}))
    assert pickle.dumps(replay) == before


def test_add_episode_requires_episode_one_env_and_capacity():
    episode = VALID_EPISODE._replace(extras=None)
    assert_rejected(lambda replay: replay.add_episode(tuple(episode)), "^episode must be an Episode")
    with pytest.raises(ValueError, match="add_episode requires num_envs=1, got 2"):
        ReplayBuffer(8, (3,), "float32", num_envs=2).add_episode(episode)
    with pytest.raises(ValueError, match="has 3 frames, which exceeds capacity 2"):
        ReplayBuffer(2, (3,), "float32").add_episode(episode)


def test_first_add_must_start_episodes_and_sample_requires_complete_return():
    replay = ReplayBuffer(9, (3,), n_step=2)
    with pytest.raises(ValueError, match=r"^first"):
        add_frame(replay, 0)
    with pytest.raises(ValueError, match=r"^final_frames cannot be given in the first add"):
        replay.add(np.uint8([[0, 0, 0]]), [0], [0], [False], [True], final_frames=np.uint8([[0, 0, 0]]))
    add_frame(replay, 0, reward=np.nan, first=True)
    add_frame(replay, 1, reward=1)
    with pytest.raises(ValueError, match="empty"):
        replay.sample(1)
    with pytest.raises(TypeError, match=r"^actions"):
        add_frame(replay, 2.5)
    add_frame(replay, 2)
    assert replay.sample(1).returns.tolist() == [1]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda tree: SumTree(0), "capacity"),
        (lambda tree: SumTree(10**12), "capacity"),
        (lambda tree: SumTree(3).find([0]), "total is 0"),
        (lambda tree: tree.set([0, 3], [5, 5]), "indices"),
        (lambda tree: tree.get([-1]), "indices"),
        (lambda tree: tree.set([0, 1], [5, np.nan]), "values"),
        (lambda tree: tree.set([0, 1], [5, -1]), "values"),
        (lambda tree: tree.set([0, 1], [5]), "values"),
        (lambda tree: tree.find([np.nan]), "prefix_sums"),
        (lambda tree: tree.find([6.1]), "prefix_sums"),
    ],
)
def test_invalid_tree_input(call, name):
    tree = SumTree(3)
    tree.set([0, 1, 2], [1, 2, 3])
    with pytest.raises(INPUT_ERRORS, match=name):
        call(tree)
    assert (tree.total, tree.get([0, 1, 2]).tolist()) == (6, [1, 2, 3])


def test_seed_determines_samples():
    first, again, other = (make_chain_buffer(100, seed=seed).sample(32) for seed in (1, 1, 2))
    assert are_batches_equal(first, again)
    assert not are_batches_equal(first, other)


def test_reseed_restarts_sampling():
    replay = make_chain_buffer(100, seed=1)
    replay.sample(5)
    replay.reseed(2)
    assert are_batches_equal(replay.sample(32), make_chain_buffer(100, seed=2).sample(32))
    replay.reseed(None)
    first = replay.sample(32)
    replay.reseed(None)
    assert not are_batches_equal(replay.sample(32), first)
