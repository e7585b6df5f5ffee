"""Worker threads, concurrent callers and forked processes."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference_replay import add_frame, are_batches_equal, generate_steps, make_chain_buffer

from dqn_replay import Batch, ReplayBuffer, Sequences, SumTree

requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def make_image_buffer(frame_shape=(84, 84), dtype="uint8", stack=4, n_step=1):
    replay = ReplayBuffer(60, frame_shape, dtype, stack=stack, n_step=n_step, num_envs=2, alpha=0.5, seed=0)
    for t, (*step, _) in enumerate(generate_steps(replay, np.random.default_rng(1), 40)):
        replay.add(*step, first=[t % 17 == 0, t % 20 == 0])
    return replay


def allocate_stacks(template, channels_last, byte_offset, stack_axis=1):
    """An array like `template`, filled with ones, that starts `byte_offset` bytes into a cache line."""
    memory = np.ones(template.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + byte_offset
    elements = memory[start : start + template.nbytes].view(template.dtype)
    if channels_last:
        return np.moveaxis(elements.reshape(np.moveaxis(template, stack_axis, -1).shape), -1, stack_axis)
    return elements.reshape(template.shape)


def run_in_forked_child(function):
    """Returns the child's exit code, which is None if it hangs."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(30)
    exit_code = child.exitcode
    child.kill()
    return exit_code


parametrize_layout = pytest.mark.parametrize("channels_last", [False, True])
parametrize_frames = pytest.mark.parametrize(
    ("options", "byte_offset"),
    [
        ({}, 0),
        ({"n_step": 5}, 16),
        ({}, 4),
        ({"frame_shape": (83, 85)}, 0),
        ({"stack": 3}, 0),
        ({"frame_shape": (42, 42), "dtype": "float32"}, 0),
    ],
)


@parametrize_layout
@parametrize_frames
def test_large_batch_equals_single_transitions_for_any_thread_count(options, byte_offset, channels_last):
    replay = make_image_buffer(**options)
    template = replay.sample(101)  # over 4 MiB, the threshold for non-temporal stores
    expected = [np.concatenate(field) for field in zip(*(replay.get([i]) for i in template.ids), strict=True)]
    for num_threads in 1, 2, 7:
        obs, next_obs = (allocate_stacks(template.obs, channels_last, byte_offset) for _ in range(2))
        out = Batch(obs, next_obs, *map(np.ones_like, template[2:]))
        assert are_batches_equal(replay.get(template.ids, out=out, num_threads=num_threads), expected)


@parametrize_layout
@parametrize_frames
def test_large_sequence_batch_equals_single_sequences_for_any_thread_count(options, byte_offset, channels_last):
    replay = make_image_buffer(**options)
    ids = replay.sample(17).ids
    single_sequences = [replay.get_sequences([i], 7, burn_in=4) for i in ids]
    expected = [np.concatenate(field) for field in zip(*single_sequences, strict=True)]
    assert expected[0].nbytes > 4 << 20
    assert expected[-1].all(axis=1).any()
    assert not expected[-1][:, 0].all()
    assert not expected[-1][:, -1].all()
    for num_threads in 1, 3:
        obs = allocate_stacks(expected[0], channels_last, byte_offset, stack_axis=2)
        out = Sequences(obs, *map(np.ones_like, expected[1:]))
        assert replay.get_sequences(ids, 7, burn_in=4, out=out, num_threads=num_threads) is out
        assert are_batches_equal(out, expected)


def test_sample_is_independent_of_thread_count():
    serial, parallel = make_image_buffer(n_step=3), make_image_buffer(n_step=3)
    for batch_size, num_threads in (1, 4), (39, 2), (64, 3), (130, 1024):
        expected = serial.sample(batch_size, sequences=True)
        assert are_batches_equal(parallel.sample(batch_size, sequences=True, num_threads=num_threads), expected)


def test_concurrent_calls_are_atomic(tmp_path):
    replay = make_chain_buffer(20, stack=2)

    def add_frames():
        for value in range(20, 5000):
            add_frame(replay, value % 256)

    def sample_batches():
        for _ in range(1500):
            batch = replay.sample(16)
            assert np.array_equal(batch.next_obs[:, 1, 0], batch.ids % 256)
            replay.update_priorities(batch.ids, batch.ids + 1.0)

    def save_and_load():
        for _ in range(20):
            replay.save(tmp_path / "replay")
            assert len(ReplayBuffer.load(tmp_path / "replay")) in (18, 19)

    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(job) for job in (add_frames, sample_batches, sample_batches, save_and_load)]:
            future.result()


def test_buffers_share_workers_concurrently():
    def count_matches(replay):
        expected = replay.sample(40)
        return sum(are_batches_equal(replay.get(expected.ids, num_threads=3)[:5], expected[:5]) for _ in range(10))

    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(count_matches, [make_image_buffer(n_step=n) for n in (1, 2, 3)])) == [10] * 3


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_forked_child_starts_its_own_workers_on_demand():
    replay = make_image_buffer()
    ids = np.tile(replay.ids(), 2)
    expected = replay.get(ids, num_threads=3)

    def check_workers():
        replay.sample(8, num_threads=3)
        assert len(os.listdir("/proc/self/task")) == 1
        for _ in range(3):
            assert are_batches_equal(replay.get(ids, num_threads=3), expected)
        assert len(os.listdir("/proc/self/task")) == 3

    assert run_in_forked_child(check_workers) == 0


@requires_fork
@pytest.mark.parametrize("target", ["buffer", "tree"])
def test_fork_during_a_call_on_another_thread(target):
    replay = make_image_buffer()
    tree = SumTree(50)
    tree.set([7], [1.0])
    calls = {"buffer": lambda: replay.sample(100, num_threads=2).ids, "tree": lambda: tree.find(np.zeros(100_000))}
    expected_size = len(calls[target]())
    stop = threading.Event()

    def call_until_stopped():
        while not stop.is_set():
            calls[target]()

    def call_once():
        assert len(calls[target]()) == expected_size

    thread = threading.Thread(target=call_until_stopped)
    thread.start()
    try:
        assert all(run_in_forked_child(call_once) == 0 for _ in range(4))
    finally:
        stop.set()
        thread.join()
