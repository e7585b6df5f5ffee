"""Saved buffers: valid files round-trip, and all others are rejected."""

import contextlib
import copy
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from reference_replay import (
    EXTRAS,
    add_frame,
    add_random_steps,
    are_batches_equal,
    generate_steps,
    get_all_transitions,
    make_chain_buffer,
)

from dqn_replay import ReplayBuffer, SumTree

DATA = Path(__file__).parents[1] / "data"


def make_filled_buffer(frame_shape=(5, 9), capacity=24):
    replay = ReplayBuffer(capacity, frame_shape, stack=2, num_envs=2, n_step=2, alpha=0.7, seed=5)
    rng = np.random.default_rng(0)
    for step in generate_steps(replay, rng, capacity):
        replay.add(*step)
    replay.update_priorities(replay.sample(10).ids, rng.random(10) * 9)
    return replay


def make_irregular_buffer(form):
    """A small buffer with full stacks, reset stacks or extras."""
    extras = EXTRAS if form == "same step" else None
    num_envs = 1 if form == "episodes" else 2
    replay = ReplayBuffer(10, (9,), stack=2, num_envs=num_envs, n_step=2, alpha=0.7, seed=5, extras=extras)
    list(add_random_steps(replay, replay, np.random.default_rng(4), 12, [form]))
    return replay


BUFFER_FACTORIES = {
    "plain": make_filled_buffer,
    "same step": lambda: make_irregular_buffer("same step"),
    "transitions": lambda: make_irregular_buffer("transitions"),
    "episodes": lambda: make_irregular_buffer("episodes"),
}


class LabelledBuffer(ReplayBuffer):
    pass


def pack_block(payload):
    return struct.pack("<I", len(payload)) + payload + struct.pack("<I", zlib.crc32(payload))


@pytest.fixture
def path(tmp_path):
    make_filled_buffer().save(path := tmp_path / "-my réplay 100%.bin")
    return path


@pytest.mark.parametrize("size", [{}, {"frame_shape": (84, 84), "capacity": 600}], ids=["one block", "many blocks"])
def test_loaded_buffer_resumes_identically(size, path):
    original = make_filled_buffer(**size)
    original.save(str(path))
    loaded = ReplayBuffer.load(path)
    for step in generate_steps(original, np.random.default_rng(1), 20):
        assert are_batches_equal(original.sample(16), loaded.sample(16))
        original.add(*step)
        loaded.add(*step)
    assert list(path.parent.iterdir()) == [path]


def test_empty_buffer_round_trip_preserves_config(path):
    config = {"capacity": 99, "frame_shape": (2, 3), "dtype": "float32", "stack": 2, "num_envs": 4, "n_step": 5}
    config |= {"gamma": 0.5, "alpha": 0.25, "action_shape": (7,), "action_dtype": "float32", "reward_shape": (6,)}
    config["extras"] = EXTRAS
    ReplayBuffer(**config).save(path)
    loaded = ReplayBuffer.load(path)
    assert {name: getattr(loaded, name) for name in config} == config
    assert len(loaded) == 0


def test_reset_after_load_truncates_episode(path):
    make_chain_buffer(3, capacity=20, n_step=3, gamma=0.5).save(path)
    replay = ReplayBuffer.load(path)
    add_frame(replay, 50, first=True)
    transitions = get_all_transitions(replay)
    assert (transitions.next_obs[:, 0, 0].tolist(), transitions.discounts.tolist()) == ([2, 2], [0.25, 0.5])


def test_format_1_file_loads():
    """Frames 0 to 11 of one episode, with reward = frame, in a capacity of 8; transition 8 has priority 6."""
    replay = ReplayBuffer.load(DATA / "format-1.replay")
    transitions = get_all_transitions(replay)
    assert transitions.obs[..., 17].tolist() == [[4, 5], [5, 6], [6, 7], [7, 8], [8, 9]]
    assert transitions.returns.tolist() == [9.5, 11, 12.5, 14, 15.5]
    assert np.bincount(replay.sample(10).ids)[6:].tolist() == [1, 1, 6, 1, 1]


def test_format_2_files_load():
    """Each frame is constant. The first file comes from add_transitions, and the second from a same-step reset."""
    transitions = get_all_transitions(ReplayBuffer.load(DATA / "format-2-transitions.replay"))
    assert transitions.obs[..., 17].tolist() == [[1, 1], [1, 2], [0, 7], [9, 8]]
    assert transitions.next_obs[..., 17].tolist() == [[2, 3], [2, 3], [9, 8], [8, 6]]
    assert transitions.returns.tolist() == [2, 2, 3, 4]
    assert transitions.discounts.tolist() == [0.25, 0.5, 0.5, 0]
    replay = ReplayBuffer.load(DATA / "format-2-extras.replay")
    assert get_all_transitions(replay).obs[..., 17].tolist() == [[False, True], [False, False]]
    assert np.array(replay.get_extras(replay.ids())["x"]).tolist() == [[[1], [3]], [[2], [4]], [[2], [4]]]


def test_burn_in_stops_at_oldest_stack_of_format_1_file():
    sequences = ReplayBuffer.load(DATA / "format-1.replay").get_sequences([7], 1, burn_in=2)
    assert sequences.obs[0, ..., 17].tolist() == [[0, 0], [4, 5], [5, 6], [6, 7]]
    assert sequences.rewards.tolist() == [[0, 6, 7]]
    assert sequences.mask.tolist() == [[0, 1, 1]]


def test_burn_in_stops_at_episode_start_of_format_2_file():
    """The file has an episode of two transitions, and then two episodes of one."""
    replay = ReplayBuffer.load(DATA / "format-2-transitions.replay")
    sequences = replay.get_sequences(replay.ids(), 1, burn_in=1)
    assert sequences.obs[:, 0, :, 17].tolist() == [[0, 0], [1, 1], [0, 0], [0, 0]]
    assert sequences.rewards.tolist() == [[0, 1], [1, 2], [0, 3], [0, 4]]
    assert sequences.mask[:, 0].tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("kind", BUFFER_FACTORIES)
@pytest.mark.parametrize("protocol", [*range(pickle.HIGHEST_PROTOCOL + 1), "deepcopy"])
def test_buffer_copy_is_equal_and_independent(kind, protocol):
    original = BUFFER_FACTORIES[kind]()
    replay_copy = copy.deepcopy(original) if protocol == "deepcopy" else pickle.loads(pickle.dumps(original, protocol))
    batches = [original.sample(16) for _ in range(2)]
    assert all(are_batches_equal(replay_copy.sample(16), batch) for batch in batches)
    assert replay_copy.extras == original.extras


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL, "deepcopy"])
def test_tree_copy_is_equal_and_independent(protocol):
    tree = SumTree(70)
    tree.set([3, 69], [0.1, 0.2])
    replay_copy = copy.deepcopy(tree) if protocol == "deepcopy" else pickle.loads(pickle.dumps(tree, protocol))
    tree.set([3], [5])
    assert (replay_copy.capacity, replay_copy.total, replay_copy.find([0, 0.1]).tolist()) == (70, 0.1 + 0.2, [3, 69])


def test_pickle_preserves_subclass_attributes():
    replay = LabelledBuffer(9)
    replay.label = "mine"
    replay_copy = pickle.loads(pickle.dumps(replay))
    assert (type(replay_copy), replay_copy.label, replay_copy.capacity) == (LabelledBuffer, "mine", 9)


def test_corrupt_pickle_is_rejected():
    with pytest.raises(ValueError, match="the pickled buffer is invalid: CRC mismatch"):
        pickle.loads(pickle.dumps(make_filled_buffer()).replace(b"DQNREPLY", b"DQNREPLX"))
    with pytest.raises(ValueError, match="values must be between 0"):
        SumTree.__new__(SumTree).__setstate__(([1, -1], {}))


@pytest.fixture(params=[*BUFFER_FACTORIES, "format 1"])
def file_content(request, path):
    if request.param == "format 1":
        return (DATA / "format-1.replay").read_bytes()
    BUFFER_FACTORIES[request.param]().save(path)
    return path.read_bytes()


def load_bytes(content):
    """Runs the parser of ReplayBuffer.load, without a file."""
    replay = ReplayBuffer.__new__(ReplayBuffer)
    replay.__setstate__((content, {}))
    return replay


def replace_byte(content, index, value):
    return content[:index] + bytes([value]) + content[index + 1 :]


def test_truncated_flipped_or_extended_file_is_rejected(file_content, path):
    truncated = [file_content[:size] for size in range(len(file_content))]
    flipped = [replace_byte(file_content, i, byte ^ 1 << i % 8) for i, byte in enumerate(file_content)]
    for content in truncated + flipped:
        with pytest.raises(ValueError):
            load_bytes(content)
    for content in [*truncated[:9], *truncated[-5:], *flipped[::100], file_content + b"\0", b"plain text"]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"^path .*réplay.* is not a valid replay file"):
            ReplayBuffer.load(path)


def test_corruption_with_valid_checksum_is_rejected_or_memory_safe(file_content):
    payload = file_content[4:-4]
    assert pack_block(payload) == file_content
    for i, original in enumerate(payload):
        for byte in {0, 3, 255, original ^ 16, original ^ 32} - {original}:
            if i in (19, 20):  # a capacity in the billions is valid, and slow under the sanitizers
                continue
            try:
                replay = load_bytes(pack_block(replace_byte(payload, i, byte)))
            except ValueError:
                continue
            ids = replay.ids()
            assert len(ids) == len(replay) <= replay.capacity
            assert replay.get_extras(ids).keys() == replay.extras.keys()
            assert np.array_equal(replay.get_sequences(ids, 3, burn_in=4).obs[:, 4], replay.get(ids).obs)
            assert len(ids) <= sum(len(episode.actions) for episode in replay.iterate_episodes()) < replay.capacity
            with contextlib.suppress(ValueError):  # all priorities may be 0
                assert replay.sample(8).weights.max() <= 1


def test_delta_just_past_frame_is_rejected():
    replay = ReplayBuffer(4, (32,))
    for frame, first in (bytes([7] * 32), True), (bytes([7] * 24) + b"lastword", False):
        replay.add(np.frombuffer(frame, np.uint8)[None], [0], [0], [False], [first])
    replay.save("saved.replay")
    payload = Path("saved.replay").read_bytes()[4:-4]
    with pytest.raises(ValueError, match="delta exceeds the frame size"):
        load_bytes(pack_block(payload.replace(b"\x03lastword", b"\x04lastword")))


def test_format_1_file_is_saved_as_format_2(path):
    original = ReplayBuffer.load(DATA / "format-1.replay")
    original.save(path)
    assert struct.unpack_from("<8sq", path.read_bytes(), 4) == (b"DQNREPLY", 2)
    assert are_batches_equal(ReplayBuffer.load(path).sample(20), original.sample(20))


@pytest.mark.parametrize(
    ("offset", "value", "message"), [(8, 3, "format version 3"), (16, 10**12, "capacity"), (144, 99, "next step")]
)
def test_invalid_header_field_is_named(offset, value, message, path):
    payload = bytearray(path.read_bytes()[4:-4])
    struct.pack_into("<q", payload, offset, value)
    path.write_bytes(pack_block(bytes(payload)))
    with pytest.raises(ValueError, match=message):
        ReplayBuffer.load(path)


def test_system_errors_raise_os_error(path):
    with pytest.raises(FileNotFoundError, match="missing"):
        ReplayBuffer.load(path.with_name("missing"))
    with pytest.raises(FileNotFoundError, match="missing"):
        make_filled_buffer().save(path.parent / "missing" / "replay")
    with pytest.raises(TypeError, match=r"^path"):
        make_filled_buffer().save(3)


def test_failed_save_preserves_existing_file(path):
    resource = pytest.importorskip("resource")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    large = make_filled_buffer((84, 84), 600)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            large.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
