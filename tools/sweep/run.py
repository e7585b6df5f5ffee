"""One run of a sweep: its command, its directory and its status."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from dqn_tools.runs.metadata import RunMetadata, find_replay_files, get_requested_steps, read_json, read_metadata
from dqn_tools.runs.source_hashes import SCRIPT, UNKNOWN, SourceHashes, hash_script
from dqn_tools.sweep.flags import format_flag, get_flag_names

STOP_SIGNALS = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
STOP_EXIT_CODES = {None, *(-number for number in STOP_SIGNALS), *(128 + number for number in STOP_SIGNALS)}
STATE_FILE = "sweep.json"
# A script takes the defaults of these from the stored run. A new run's would differ on another device or release.
STORED_DEFAULT_FLAGS = {"num-envs", "clip-rewards"}
ERROR_SEARCH_BYTES = 50_000  # at the end of output.log


def extract_error_message(output: str) -> str:
    """Return the last line, or if that closes one of tyro's boxes, the box's text above its first horizontal rule."""
    output = output.strip()
    if not output.endswith("╯"):
        return "".join(output.splitlines()[-1:])
    box_body = output.rpartition("╮")[2]
    message = box_body.partition("─")[0]
    return " ".join(re.sub("[│╰]", " ", message).split())


@dataclass
class Run:
    """config.json says what was trained. STATE_FILE adds only how the sweep's last command exited."""

    script: Path
    source_hashes: SourceHashes  # when the sweep started; the preflight adds those of the modules
    flags: list[str]  # all but the seed
    seed: int
    run_dir: Path
    drop_replay: bool
    parsed_args: dict[str, Any] = field(default_factory=dict)  # set by the preflight, if the script has `Args`
    snapshot: Path | None = None  # runs in place of `script`, with --use-snapshots

    @property
    def command(self) -> list[str]:
        return [str(self.script), *self.flags, "--seed", str(self.seed)]

    @property
    def executed_file(self) -> Path:
        return self.snapshot or self.script

    @property
    def import_environment(self) -> dict[str, str]:
        """For `python -P`: imports resolve in the directory of `script`, and then on PYTHONPATH."""
        paths = filter(None, [str(self.script.parent), os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(paths)}

    @property
    def uses_gpu(self) -> bool:
        return bool(self.parsed_args.get("cuda", True))

    @property
    def requested_steps(self) -> int | None:
        return get_requested_steps(self.parsed_args) if "total_timesteps" in self.parsed_args else None

    def read_json(self, name: str) -> dict[str, Any]:
        with suppress(ValueError):
            return read_json(self.run_dir / name)
        return {}

    def read_metadata(self) -> RunMetadata | None:
        with suppress(ValueError, KeyError):  # get_status reports the corruption
            return read_metadata(self.run_dir)
        return None

    def update_state_file(self, **values: Any) -> None:
        temporary_path = self.run_dir / f"{STATE_FILE}.{os.getpid()}"
        temporary_path.write_text(json.dumps(self.read_json(STATE_FILE) | values))
        temporary_path.replace(self.run_dir / STATE_FILE)

    def get_fingerprint(self) -> dict[str, Any]:
        """Changes if the run is trained or evaluated outside the sweep, or loses a file that can be regenerated."""
        files = [path.name for path in self.run_dir.iterdir() if path.suffix in (".json", ".mp4", ".cleanrl_model")]
        return {"args": self.read_json("config.json").get("args"), "files": sorted({*files} - {STATE_FILE})}

    def is_locked(self) -> bool:
        """Whether a process is using the directory, such as one that outlived an earlier sweep."""
        if (lock := self.run_dir / ".lock").exists():
            try:
                with filelock.FileLock(lock, timeout=0):
                    pass
            except filelock.Timeout:
                return True
        return False

    def get_status(self) -> str:
        if self.is_locked():
            return "running"
        state = self.read_json(STATE_FILE)
        try:
            metadata = read_metadata(self.run_dir)
        except ValueError, KeyError:
            return "damaged"
        if state.get("command") != self.command:
            return "interrupted" if metadata and not metadata.finished else "not started"
        exit_code = state.get("exit_code")
        if exit_code == 0:
            fingerprint = self.get_fingerprint()
            is_unchanged = state.get("results", fingerprint) == fingerprint
            return "finished" if is_unchanged and (metadata is None or metadata.finished) else "interrupted"
        if exit_code in STOP_EXIT_CODES:
            return "interrupted"
        return "refused" if metadata and metadata.finished else "failed"

    def get_source_hashes(self) -> list[SourceHashes]:
        """Of each source version that trained the run, oldest first."""
        if metadata := self.read_metadata():
            return [hashes for hashes, _ in metadata.source_history] if metadata.steps or metadata.finished else []
        state = self.read_json(STATE_FILE)  # for a script that writes no config.json
        return [{SCRIPT: state.get("code", UNKNOWN)}] if state.get("exit_code") == 0 else []

    def get_last_source_hashes(self) -> SourceHashes:
        return next(reversed(self.get_source_hashes()), {})

    def find_snapshot(self) -> Path | None:
        """Return the run's copy of the script that last trained it."""
        source_hash = self.get_last_source_hashes().get(SCRIPT, UNKNOWN)
        if source_hash == UNKNOWN:
            return None
        paths = [*self.run_dir.glob("*.py"), *self.run_dir.glob("code-*/*.py")]
        return next((path for path in paths if hash_script(path) == source_hash), None)

    def has_source_changed(self, stored: SourceHashes) -> bool:
        """Whether a file in `stored` is known to have changed since. A new import changes its importer."""
        return any(stored.get(name, UNKNOWN) not in (UNKNOWN, value) for name, value in self.source_hashes.items())

    def get_used_flag_names(self) -> set[str]:
        """The flags of this command and of all earlier sweep commands in the directory."""
        state = self.read_json(STATE_FILE)
        return {*state.get("flag_names", []), *get_flag_names([*(state.get("command") or []), *self.flags])}

    def get_reset_flags(self) -> list[str]:
        """A script resumes with its stored arguments as defaults. These flags restore the command's own defaults."""
        stored_args = self.read_json("config.json").get("args", {})
        excluded = {"run-dir", *get_flag_names(self.command), *(STORED_DEFAULT_FLAGS - self.get_used_flag_names())}
        flags = []
        for name, value in self.parsed_args.items():
            if stored_args.get(name, value) != value and name.replace("_", "-") not in excluded:
                flags += format_flag(name, value)
        return flags

    def read_error_message(self) -> str:
        with suppress(FileNotFoundError), open(self.run_dir / "output.log", "rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - ERROR_SEARCH_BYTES, 0))
            return extract_error_message(log.read().decode(errors="replace"))
        return ""

    def save_command(self, command: list[str] | None) -> None:
        self.update_state_file(command=command, flag_names=sorted(self.get_used_flag_names()))

    def start_process(self, environment: dict[str, str], **options: Any) -> subprocess.Popen:
        self.update_state_file(code=self.source_hashes[SCRIPT], requested_steps=self.requested_steps, exit_code=None)
        self.save_command(self.command)
        command = [sys.executable, *self.command]
        if self.snapshot:
            command = [sys.executable, "-P", str(self.snapshot), *self.command[1:]]
            environment = environment | self.import_environment
        command += [*self.get_reset_flags(), "--run-dir", str(self.run_dir)]
        environment = environment | {"PYTHONIOENCODING": "utf-8"}  # as `read_error_message` decodes it
        with open(self.run_dir / "output.log", "ab") as log:
            options |= {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, env=os.environ | environment, **options)

    def save_exit_code(self, exit_code: int) -> None:
        self.update_state_file(exit_code=exit_code, results=self.get_fingerprint())
        self.delete_replay_files()

    def delete_replay_files(self) -> None:
        """Only with --drop-replays, and only once the run has finished."""
        if self.drop_replay and self.get_status() == "finished":
            for path in find_replay_files(self.run_dir):
                path.unlink()
