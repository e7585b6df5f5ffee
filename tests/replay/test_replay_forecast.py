"""The memory forecast. The cgroups and machines here are directories of fake system files."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dqn_replay
from dqn_replay import ReplayBuffer

NOISE = np.random.default_rng(0).integers(256, size=(2, 10, 1000), dtype=np.uint8)  # 1,045 bytes with its index
VERSION_1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:blkio,memory:/jobs/a:1\n0::/\n",
    "proc/self/mountinfo": "1 0 0:1 / /cg/cpu rw - cgroup cgroup rw,cpu\n"
    "2 0 0:2 / /cg/memory rw shared:9 - cgroup cgroup rw,blkio,memory\n",
    "cg/cpu/memory.limit_in_bytes": 1,
    "cg/memory/memory.limit_in_bytes": 9223372036854771712,
}
VERSION_2 = {
    "proc/self/cgroup": "0::/jobs/a\n",
    "proc/self/mountinfo": "1 0 0:1 / / rw - ext4 /dev/a rw\n2 0 0:2 / /cg rw - cgroup2 cgroup2 rw\n",
    "cg/jobs/a/memory.max": "max",
    "cg/jobs/b/memory.max": 1,
}
CONTAINER = VERSION_2 | {"proc/self/mountinfo": "2 0 0:2 /jobs/a /cg rw - cgroup2 cgroup2 rw\n"}


def add_noise_frames(replay, frames):
    all_false = np.zeros(10, bool)
    for t in range(frames // 10):
        replay.add(NOISE[t % 2], [0] * 10, all_false, all_false, all_false | (t == 0))
    return replay


def make_noise_buffer(frames, capacity=3_000_000):
    return add_noise_frames(ReplayBuffer(capacity, (1000,), num_envs=10), frames)


def write_system_files(files=(), memory=64e9, swap=0, used=0.5e9):
    default_files = {
        "proc/meminfo": f"MemTotal: {memory / 1024:.0f} kB\nSwapTotal:\t{swap / 1024:.0f} kB\n",
        "proc/self/status": f"Name: python\nRssAnon: {used / 2048:.0f} kB\nVmSwap: {used / 2048:.0f} kB\n",
    }
    for name, text in (default_files | dict(files)).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    return Path.cwd()


def test_estimate_matches_final_size():
    replay = make_noise_buffer(1000, capacity=20_000)
    halfway = replay.forecast(10_000)
    full = replay.forecast(10**9)
    assert halfway.nbytes == pytest.approx(add_noise_frames(replay, 9000).nbytes, rel=0.001)
    assert full.nbytes == pytest.approx(add_noise_frames(replay, 30_000).nbytes, rel=0.01)
    assert full[1:] == (None, 20_000)
    assert replay.forecast(10**9) == (replay.nbytes, None, 20_000)


def test_initial_keyframes_do_not_inflate_estimate():
    replay = ReplayBuffer(1_000_000, num_envs=8)
    all_false = np.zeros(8, bool)
    for t in range(3):
        assert replay.forecast(10**6).nbytes == pytest.approx(45.2e6, rel=0.01)
        replay.add(np.zeros((8, 84, 84), np.uint8), [0] * 8, all_false, all_false, all_false | (t == 0))


@pytest.mark.parametrize(
    ("files", "swap", "limit"),
    [
        (VERSION_1 | {"cg/memory/jobs/a:1/memory.limit_in_bytes": 1_200_000_000}, 0, 1.2),
        (VERSION_1 | {"cg/memory/jobs/memory.limit_in_bytes": 1_200_000_000}, 0.3e9, 1.5),
        (VERSION_1 | {"cg/memory/jobs/memory.memsw.limit_in_bytes": 1_300_000_000}, 9e9, 1.3),
        (VERSION_2 | {"cg/jobs/a/memory.max": 1_200_000_000, "cg/jobs/memory.max": 2_000_000_000}, 0, 1.2),
        (VERSION_2 | {"cg/jobs/memory.max": 1_200_000_000}, 0.3e9, 1.5),
        (VERSION_2 | {"cg/jobs/memory.max": 1_200_000_000, "cg/jobs/a/memory.swap.max": 0}, 9e9, 1.2),
        (CONTAINER | {"cg/memory.max": 1_200_000_000}, 0, 1.2),
    ],
)
def test_lowest_cgroup_limit_is_reported(files, swap, limit):
    forecast = make_noise_buffer(10_000)._forecast_under(write_system_files(files, memory=2e9, swap=swap), 10**7)
    estimate = "estimated replay buffer size is 3.1 GB, so this process will need 3.6 GB"
    assert forecast.shortage == f"{estimate}, and the cgroup's limit is {limit} GB"
    assert forecast.capacity == {1.2: 430_000, 1.3: 490_000, 1.5: 630_000}[limit]


def test_machine_limit_includes_swap():
    replay = make_noise_buffer(10_000)
    forecast = replay._forecast_under(write_system_files(VERSION_2, memory=1e9, swap=1e9), 10**7)
    assert forecast.shortage.endswith("the machine's memory, with its swap, is 2.0 GB")
    assert replay._forecast_under(write_system_files(memory=1e9, swap=3e9), 10**7).shortage is None


def test_short_run_fits_despite_oversized_capacity():
    assert make_noise_buffer(10_000)._forecast_under(write_system_files(memory=1e9), 400_000)[1:] == (None, 3_000_000)


@pytest.mark.parametrize(
    ("frame_count", "remaining_frames", "free_bytes", "reported"),
    [
        (9000, 2_000_000, 0.5e9, False),  # too few frames for an estimate
        (100, 2_000_000, 0.05e9, True),  # unless the limit is within the headroom
        (10_000, 1_000_000, 0.9e9, False),  # marginal
        (10_000, 200_000, 0.1e9, True),  # the same run, later
        (10_000, 50_000, 0.051e9, True),
        (10_000, 50_000, 0.053e9, False),
    ],
)
def test_marginal_shortage_is_reported_only_near_limit(frame_count, remaining_frames, free_bytes, reported):
    forecast = make_noise_buffer(frame_count)._forecast_under(
        write_system_files(memory=2e9, used=2e9 - free_bytes), frame_count + remaining_frames
    )
    assert (forecast.shortage is not None) == reported


@pytest.mark.parametrize("files", [{"proc/meminfo": ""}, {"proc/self/status": "?"}])
def test_unreadable_limit_is_ignored(files):
    malformed_files = {"proc/self/cgroup": "::\n:", "proc/self/mountinfo": "- cgroup2 a b"}
    assert (
        make_noise_buffer(10_000)
        ._forecast_under(write_system_files(malformed_files | files, memory=1e9), 10**7)
        .shortage
        is None
    )


def test_frames_must_be_non_negative_integer():
    with pytest.raises(ValueError, match="frames must not be negative"):
        make_noise_buffer(0).forecast(-1)
    with pytest.raises(TypeError, match="frames must be an integer"):
        make_noise_buffer(0).forecast(1e6)


LIMITED_RUNS = """
import json, re, resource, sys
import numpy as np
from dqn_replay import ReplayBuffer

def fill_buffer(capacity):
    replay = ReplayBuffer(capacity, num_envs=4)
    for t in range(capacity // 4):
        replay.add(noise[t % 2], [0] * 4, all_false, all_false, all_false | (t == 0))
        if t % 25 == 0 and (forecast := replay.forecast(capacity)).shortage:
            return forecast.shortage, forecast.capacity, len(bytearray(40_000_000))

noise = np.random.default_rng(0).integers(256, size=(2, 4, 84, 84), dtype=np.uint8)
all_false = np.zeros(4, bool)
used = 1024 * int(re.search(sys.argv[2] + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(getattr(resource, sys.argv[1]), (used + 150_000_000,) * 2)
far_over = fill_buffer(1_000_000)
print(json.dumps([far_over, fill_buffer(far_over[1]), fill_buffer(22_000), fill_buffer(20_000)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the usage of a limit")
@pytest.mark.parametrize(("limit", "usage", "flag"), [("RLIMIT_AS", "VmSize", "-v"), ("RLIMIT_DATA", "VmData", "-d")])
def test_rlimit_stops_only_runs_that_exceed_it(limit, usage, flag):
    command = [sys.executable, "-c", LIMITED_RUNS, limit, usage]
    environment = {"PYTHONPATH": str(Path(dqn_replay.__file__).parent)}
    if "libasan" in Path("/proc/self/maps").read_text():
        pytest.skip("AddressSanitizer reserves a large address space")
    output = subprocess.check_output(command, env=environment | {"OMP_NUM_THREADS": "1"})
    far_over, suggested, just_over, just_under = json.loads(output)
    for shortage, capacity, checkpoint_bytes in far_over, just_over:
        assert f"the process's limit (ulimit {flag})" in shortage
        assert 7000 < capacity < 15_000
        assert checkpoint_bytes == 40_000_000
    assert far_over[0].startswith("estimated replay buffer size is 7.1 GB")
    assert suggested is None
    assert just_under is None
