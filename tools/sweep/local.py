"""Runs a sweep on this machine."""

import os
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from tqdm import tqdm

from dqn_tools.sweep.plan import Args, Machine
from dqn_tools.sweep.run import Run

POLL_SECONDS = 0.1


@dataclass
class Job:
    """If another process has locked the run's directory, the job waits for it and then resumes the run."""

    run: Run
    thread_count: int
    gpu: str | None
    process: subprocess.Popen | None = None

    def poll(self) -> bool:
        """Start the process or collect its exit code. Return whether the job is still active."""
        if self.process and self.process.poll() is not None:
            exit_code, self.process = self.process.returncode, None
            if exit_code == 0 or not self.run.is_locked():
                self.run.save_exit_code(exit_code)
                return False
        elif not self.process and not self.run.is_locked():
            environment = {"OMP_NUM_THREADS": str(self.thread_count)}
            self.process = self.run.start_process(
                environment | ({"CUDA_VISIBLE_DEVICES": self.gpu} if self.gpu else {})
            )
        return True


@dataclass
class JobQueue:
    pending_runs: list[Run]
    max_jobs: int
    thread_count: int  # of each job
    gpus: list[str]
    jobs: list[Job] = field(default_factory=list)

    def poll(self) -> None:
        while self.pending_runs and len(self.jobs) < self.max_jobs:
            run, used_gpus = self.pending_runs.pop(0), [job.gpu for job in self.jobs]
            gpu = min(self.gpus, key=used_gpus.count) if self.gpus and run.uses_gpu else None
            self.jobs.append(Job(run, self.thread_count, gpu))
        self.jobs = [job for job in self.jobs if job.poll()]


def create_queues(args: Args, machine: Machine, runs: list[Run]) -> list[JobQueue]:
    """The thread count affects a CPU run's rounding, so it depends on --cores and --jobs, and never on `runs`."""
    gpus = [str(index) for index in range(machine.gpus)]
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(gpus)).split(",")[: len(gpus)]
    cores = args.cores or machine.cores
    max_jobs = args.jobs or max(cores // 2, 1)
    thread_count = max(cores // max_jobs, 1)
    gpu_runs = [run for run in runs if gpus and run.uses_gpu]
    if args.jobs or not gpu_runs:
        return [JobQueue(runs, max_jobs, thread_count, gpus)]
    cpu_runs = [run for run in runs if not run.uses_gpu]
    gpu_cores = cores // 2 if cpu_runs else cores
    return [
        JobQueue(gpu_runs, len(gpus), max(gpu_cores // len(gpus), 1), gpus),
        JobQueue(cpu_runs, max(max_jobs // 2, 1), thread_count, []),
    ]


def run_locally(args: Args, machine: Machine, runs: list[Run], stop_signals: list[int]) -> Iterator[list[Run]]:
    """Yield the active runs after every poll, until none is left."""
    if locked_count := sum(run.is_locked() for run in runs):
        tqdm.write(f"Runs that another process is still training: {locked_count}. The sweep waits for them.")
    queues = create_queues(args, machine, sorted(runs, key=lambda run: not run.is_locked()))  # those use cores already
    while not stop_signals and any(queue.pending_runs or queue.jobs for queue in queues):
        for queue in queues:
            queue.poll()
        yield [job.run for queue in queues for job in queue.jobs]
        time.sleep(POLL_SECONDS)
    started = [(job.run, job.process) for queue in queues for job in queue.jobs if job.process]
    for _, process in started:
        process.terminate()
    for run, process in started:
        run.save_exit_code(process.wait())
