"""For all tests. It imports only pytest, so that the replay buffer's tests also run on its standalone install."""

import os
import signal

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # otherwise the thread count, and so the rounding, follows the load
pytest.register_assert_rewrite("reference_replay", "helpers", "fake_cuda", "processes", "toy_envs")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def reset_signal_handlers():
    """A sweep leaves its handlers installed, and scripts inherit the signals that a background job or nohup ignores."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in {"SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], signal.SIG_DFL)
