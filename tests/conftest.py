import gc
import multiprocessing
import os
import signal
from functools import cache
from importlib.metadata import PathDistribution

import pytest
from tensorboard.summary.writer import event_file_writer

from dqn_tools.sweep.run import STOP_SIGNALS

os.environ.setdefault("OMP_NUM_THREADS", "1")  # otherwise the thread count, and so the rounding, follows the load
pytest.register_assert_rewrite("reference_replay", "helpers", "fake_cuda")
multiprocessing.set_forkserver_preload(["conftest", "helpers", "torch._dynamo"])
# TensorBoard sorts the event files of one second and process by this counter, as text.
event_file_writer._global_uid._value = 10**6
# Each run records the version of every installed package. Parse their metadata once.
read_metadata = PathDistribution.metadata.fget
read_cached_metadata = cache(lambda path: read_metadata(PathDistribution(path)))
PathDistribution.metadata = property(lambda distribution: read_cached_metadata(distribution._path))


def pytest_collection_finish():
    gc.freeze()  # each graph capture calls gc.collect, which would traverse every imported module


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def reset_signal_handlers():
    """A sweep leaves its handlers installed, and scripts inherit the signals that a background job or nohup ignores."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    """No test cuts the power. The tests of a full disk install an fsync of their own."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
