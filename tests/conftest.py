import gc
import multiprocessing
import os
import signal

import pytest
from tensorboard.summary.writer import event_file_writer

from dqn_tools.sweep_runs import STOP_SIGNALS

os.environ.setdefault("OMP_NUM_THREADS", "1")  # otherwise the thread count, and so the rounding, follows the load
pytest.register_assert_rewrite("reference_replay", "helpers", "fake_cuda")
multiprocessing.set_forkserver_preload(["gymnasium", "joblib", "pytest", "torch._dynamo", "torch.utils.tensorboard"])
# TensorBoard sorts the event files of one second and process by this counter, as text.
event_file_writer._global_uid._value = 10**6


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
