"""Runs a script as __main__ in a new process, forked from a server that has already imported the libraries."""

import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

from helpers import make_flags

multiprocessing.set_forkserver_preload(["helpers", "torch._dynamo"])


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def build_command(script, path=None, **changes):
    command = [str(path or script.__file__)]
    for name, value in make_flags(script, **changes).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            command += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return command


def run_as_main(command, environment, error_path):
    if os.name == "posix":
        os.setsid()  # so that a test can signal the process group, as a terminal does
    if error_path:
        os.dup2(os.open(error_path, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    os.environ.update(environment)
    tempfile.tempdir = None  # so that TMPDIR is read again
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    runpy.run_path(command[0], run_name="__main__")


def start_command(command, error_path=None, **environment):
    process = multiprocessing.Process(target=run_as_main, args=(command, environment, error_path))
    process.start()
    return process


def run_command(command, **environment):
    process = start_command(command, **environment)
    process.join()
    assert process.exitcode == 0
