"""Training speed when the cores are shared: with the default thread count, and with OMP_NUM_THREADS.

python benchmarks/cpu_contention.py
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import tyro
from common import print_system_info, print_table, require_bench_extra
from training import get_script_flags, time_run


@dataclass
class Args:
    script: str = "double_dqn_atari.py"  # it may have flags of its own, in quotes
    env_id: str = "BreakoutNoFrameskip-v4"
    steps: int = 2000  # timed steps in a run


def main(args: Args) -> None:
    require_bench_extra()
    print_system_info("torch")
    cores = torch.get_num_threads()

    def measure_throughput(runs: int = 1, **variables: str) -> float:
        """Return the mean of concurrent runs."""
        flags = ["--env-id", args.env_id, *get_script_flags(args.script)]
        with ThreadPoolExecutor(runs) as pool:
            timings = [pool.submit(time_run, args.script, flags, args.steps, **variables) for _ in range(runs)]
        return sum(timing.result().steps_per_second for timing in timings) / runs

    speeds = {"idle; all cores": (measure_throughput(), measure_throughput(OMP_NUM_THREADS=str(cores)))}
    speeds["two runs; half the cores each"] = (
        measure_throughput(2),
        measure_throughput(2, OMP_NUM_THREADS=str(max(cores // 2, 1))),
    )
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            speeds["one core busy; the other cores"] = (
                measure_throughput(),
                measure_throughput(OMP_NUM_THREADS=str(max(cores - 1, 1))),
            )
        finally:
            busy.kill()
    rows = [
        [case, f"{default:,.0f}", f"{tuned:,.0f}", f"{default / tuned:.2f}"]
        for case, (default, tuned) in speeds.items()
    ]
    print_table([["Steps per second in each run", "default", "OMP_NUM_THREADS", "ratio"], *rows])


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
