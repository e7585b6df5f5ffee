"""Runs a sweep as SLURM job arrays, through submitit."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from tqdm import tqdm

from dqn_tools.sweep.plan import Args
from dqn_tools.sweep.run import STATE_FILE, Run

POLL_SECONDS = 10  # between squeue calls


@dataclass
class SlurmJob:
    """Shortly before a timeout or preemption SLURM sends SIGUSR2, and submitit calls `checkpoint` and requeues."""

    thread_count: int

    def __call__(self, run: Run) -> None:
        import submitit

        run.update_state_file(job=submitit.JobEnvironment().job_id)  # the sweep does too, but may be killed first
        ignore_warning_signal = partial(signal.signal, signal.SIGUSR2, signal.SIG_IGN)
        self.process = run.start_process({"OMP_NUM_THREADS": str(self.thread_count)}, preexec_fn=ignore_warning_signal)
        run.save_exit_code(self.process.wait())

    def checkpoint(self, run: Run) -> Any:
        from submitit.helpers import DelayedSubmission

        self.process.terminate()
        os.waitpid(self.process.pid, 0)  # not process.wait(): this call has interrupted one, which holds its lock
        return DelayedSubmission(SlurmJob(self.thread_count), run)


def get_queued_jobs() -> set[str]:
    command = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
    return set(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split())


def submit_array(args: Args, runs: list[Run], gpu_count: int) -> None:
    import submitit

    executor = submitit.SlurmExecutor(runs[0].run_dir.parent / "slurm", max_num_timeout=1000)
    executor.update_parameters(job_name=args.out.name, time=args.minutes, array_parallelism=args.jobs or 256)
    executor.update_parameters(cpus_per_task=args.cpus, gpus_per_node=gpu_count or None, mem=f"{args.memory_gb}G")
    executor.update_parameters(additional_parameters=args.sbatch, srun_args=[f"--cpus-per-task={args.cpus}"])
    for run in runs:
        run.save_command(None)  # an earlier attempt's exit code does not apply to this one
    for run, job in zip(runs, executor.map_array(SlurmJob(args.cpus), runs), strict=True):
        run.update_state_file(job=job.job_id)


def submit_runs(args: Args, runs: list[Run]) -> None:
    """Submit one array for the runs that use a GPU, and one for those that do not."""
    for gpu_count in {0, args.gpus}:
        if matching_runs := [run for run in runs if args.gpus * run.uses_gpu == gpu_count]:
            submit_array(args, matching_runs, gpu_count)


def run_on_slurm(args: Args, runs: list[Run], stop_signals: list[int]) -> Iterator[list[Run]]:
    """Yield the queued or running runs every second, until none is left."""
    queued = get_queued_jobs()
    submit_runs(
        args, [run for run in runs if run.read_json(STATE_FILE).get("job") not in queued and not run.is_locked()]
    )
    jobs = {job: run for run in runs if (job := run.read_json(STATE_FILE).get("job"))}
    while (active := jobs.keys() & get_queued_jobs()) and not stop_signals:
        for _ in range(POLL_SECONDS):
            yield [jobs[job] for job in active]
            time.sleep(0 if stop_signals else 1)
    if active:
        arrays = " ".join(sorted({job.partition("_")[0] for job in active}))
        tqdm.write(f"Jobs still queued or running: {len(active)}. Repeat the command to monitor them.")
        tqdm.write(f"To stop them: scancel {arrays}")
        raise SystemExit(128 + stop_signals[0])
