"""What the tools read from a run directory: its scalars, its step count and its source hash."""

from pathlib import Path

import numpy as np
import pytest
from fake_runs import EVALUATION, RETURN, update_json, write_cleanrl_run, write_events, write_native_run

from dqn_tools.runs.event_files import read_event_file, read_last_events
from dqn_tools.runs.logs import ACTUAL, OVERESTIMATE, PREDICTED, read_run
from dqn_tools.runs.source_hashes import hash_source

SCRIPT = b'''"""A script."""
import torch
def loss(x):
    """Its loss."""
    return x ** 2  # squared
# ---- Shared: files
import json
def save(): pass
'''
A, B = hash_source(b"a"), hash_source(b"b")


def test_scalars_are_read_for_any_step_and_tag():
    steps = [0, 1, 127, 128, 2**14, 2**21 - 1, 21 * 2**7, 2**28, 2**40]
    tags = RETURN, "x", "xx", f"my/{RETURN}", "charts/episodic_length", "損失/é", "long" * 50
    path = write_events(Path("run"), [(tag, step, index - 0.5) for step in steps for index, tag in enumerate(tags)])
    scalars = read_event_file(path, [*tags, "charts/absent", "absent" * 900]).scalars
    assert {tag: points.tolist() for tag, points in scalars.items()} == {
        tag: [[step, 2e9 + 3600 * step, index - 0.5] for step in steps] for index, tag in enumerate(tags)
    }
    assert read_event_file(write_events(Path("run"), [("x", 1, 1)], first_step=21 * 2**7), []).first_step == 21 * 2**7


def test_last_events_are_read_from_incomplete_file():
    path = write_events(Path("run"), [(RETURN, step, 0) for step in range(1000)])
    path.write_bytes(path.read_bytes()[:-9])
    assert [event.step for event in read_last_events(path, byte_count=200)] == [997, 998]


def test_every_changed_byte_and_truncation_is_detected():
    run_dir = write_native_run("r", 50, log_events=False)
    path = write_events(run_dir, [(RETURN, 50, 1), (RETURN, 100, 2), (EVALUATION, 100, 50)], first_step=1)
    original, rng = path.read_bytes(), np.random.default_rng(0)
    assert read_run(run_dir).curves[RETURN][:, 2].tolist() == [1, 2]
    for index in range(len(original)):
        changed = bytearray(original)
        changed[index] ^= rng.integers(1, 256)
        for content in changed, original[:index]:
            path.write_bytes(content)
            run = read_run(run_dir)
            assert (bool(run.error), run.curves, run.steps, run.mean_return) == (True, {}, 100, 50), index


@pytest.mark.parametrize("changed_count", [2, 3, 4, 100])
def test_equal_errors_in_several_records_are_detected(changed_count):
    path = write_events(Path("run"), [(RETURN, step, 3) for step in range(1, 101)])
    assert read_event_file(path, [RETURN]).scalars[RETURN][:, 2].tolist() == [3] * 100
    path.write_bytes(path.read_bytes().replace(np.float32(3).tobytes(), np.float32(999).tobytes(), changed_count))
    with pytest.raises(ValueError, match="checksum mismatch"):
        read_event_file(path, [RETURN])


def test_swapped_values_and_errors_in_long_records_are_detected():
    long_tag = "x" * 2000
    path = write_events(Path("run"), [(RETURN, 1, 3), (RETURN, 2, 5), (long_tag, 3, 7)])
    original = path.read_bytes()
    three, five, seven = (value.tobytes() for value in np.float32([3, 5, 7]))
    for content in original.replace(five, three).replace(three, five, 1), original.replace(seven, three):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="checksum mismatch"):
            read_event_file(path, [RETURN, long_tag])


def test_resume_drops_repeated_steps_and_pauses():
    run_dir = write_native_run("r", 0, steps=0, log_events=False)
    first = write_events(run_dir, [(RETURN, step, 0) for step in (1, 2, 3, 4)], first_step=1)
    first.write_bytes(first.read_bytes()[:-9])  # killed while writing, after its checkpoint
    write_events(run_dir, [(RETURN, step, 1) for step in (3, 4, 5)], first_step=3)
    assert read_run(run_dir).curves[RETURN].tolist() == [[1, 1, 0], [2, 2, 0], [3, 3, 1], [4, 4, 1], [5, 5, 1]]


@pytest.mark.parametrize(("byte_count", "missing_steps"), [(0, "1 to 50"), (200, "21 to 50")])
def test_missing_steps_are_reported(byte_count, missing_steps):
    run_dir = write_native_run("r", 1, log_events=False)
    first = write_events(run_dir, [(RETURN, step, 1) for step in range(10, 51, 10)], first_step=1)
    write_events(run_dir, [(RETURN, 100, 1), (EVALUATION, 100, 1)], first_step=51)
    assert read_run(run_dir).error == ""
    first.write_bytes(first.read_bytes()[:byte_count])
    assert read_run(run_dir).error == f"its event files lack steps {missing_steps}"


@pytest.mark.parametrize(("num_envs", "error"), [(32, ""), (8, "its event files lack steps 33 to 64")])
def test_logs_may_be_one_iteration_apart(num_envs, error):
    run_dir = write_native_run("r", 1, log_events=False, num_envs=num_envs)
    write_events(run_dir, [(RETURN, 32, 1)], first_step=1)
    write_events(run_dir, [(RETURN, 100, 1), (EVALUATION, 100, 1)], first_step=65)
    assert read_run(run_dir).error == error


@pytest.mark.parametrize(("last_step", "is_finished"), [(989, False), (990, True)])
def test_cleanrl_run_is_finished_within_one_percent(last_step, is_finished):
    flags = {"exp_name": "dqn", "seed": 1, "env_id": "A", "total_timesteps": 1000}
    write_events(Path("run"), [(RETURN, last_step, 0)], flags=flags)
    assert read_run(Path("run")).finished == is_finished


def test_truncated_cleanrl_run_is_rejected():
    path = write_cleanrl_run("r", 1, returns=[10, 20])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is truncated"):
        read_run(path.parent)


def test_later_evaluation_replaces_one_at_same_step():
    run_dir = write_native_run("r", 0, log_events=False)
    first = [(EVALUATION, 30, 1), (EVALUATION, 60, 2), (PREDICTED, 60, 7), (ACTUAL, 60, 5)]
    write_events(run_dir, [*first, (EVALUATION, 100, 3), (PREDICTED, 100, 9), (ACTUAL, 100, 1)], first_step=1)
    assert read_run(run_dir).curves[OVERESTIMATE][:, [0, 2]].tolist() == [[60, 2], [100, 8]]
    write_events(run_dir, [(EVALUATION, 100, 4)], first_step=101)
    curves = read_run(run_dir).curves
    assert curves[EVALUATION][:, [0, 2]].tolist() == [[30, 1], [60, 2], [100, 4]]
    assert curves[OVERESTIMATE][:, [0, 2]].tolist() == [[60, 2]]


def test_steps_and_score_come_from_metadata():
    run_dir = write_native_run("r", 7)
    write_events(run_dir, [(RETURN, 130, 1)], first_step=101)  # an extension, killed before its first checkpoint
    run = read_run(run_dir)
    assert (run.finished, run.steps, run.mean_return, run.curves[RETURN][-1, 0]) == (True, 100, 7, 100)
    (run_dir / "evaluation.json").unlink()
    run = read_run(run_dir)
    assert (run.finished, run.steps, run.mean_return) == (False, 100, None)


def test_version_0_1_directory_is_read():
    run_dir = write_native_run("finished", 7, sources=[(0, "a")])
    update_json(run_dir / "config.json", step=None, code=None)
    run = read_run(run_dir)
    assert (run.finished, run.steps, run.mean_return, run.settings["source"]) == (True, 100, 7, A)
    run_dir = write_native_run("stopped", 7, steps=60)
    update_json(run_dir / "config.json", step=None, code=None)
    (run_dir / "checkpoint-40.replay").touch()
    run = read_run(run_dir)
    assert (run.finished, run.steps, run.mean_return, run.curves[RETURN][-1, 0]) == (False, 40, None, 60)


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        (b"A script.", b"Mine.", True),
        (b'    """Its loss."""\n', b"", True),
        (b"x ** 2  # squared", b"(x**2)", True),
        (b"\n", b"\r\n", True),
        (b"import json", b"import os", False),
        (b"pass", b"return 1", False),
        (b"** 2", b"** 3", False),
        (b"import torch", b"import jax as torch", False),
        (b"# ---- Shared", b"# Shared", True),
    ],
)
def test_source_hash_covers_whole_syntax_tree(old, new, is_same):
    assert (hash_source(SCRIPT.replace(old, new)) == hash_source(SCRIPT)) == is_same


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ([(0, "a"), (40, "b")], f"{A} then {B} from step 40"),
        ([(0, "a"), (40, "b"), (70, "a")], f"{A} then {B} from step 40 then {A} from step 70"),
        ([(0, "a"), (40, "a  # a comment")], A),
        ([(0, "a"), (40, "b"), (40, "a")], A),
        ([(0, "a"), (100, "b")], A),
        ([(0, "a"), (0, "b")], B),
    ],
)
def test_source_history_has_only_versions_that_trained(sources, expected):
    assert read_run(write_native_run("r", 0, sources=sources)).settings["source"] == expected
