"""Random events in one run directory. After each, no data is lost and the tools report the true state."""

import math
import random
import signal
from contextlib import suppress
from itertools import count, groupby
from pathlib import Path

import pytest
from helpers import (
    are_weights_equal,
    cartpole_ddqn,
    import_patched_script,
    load_tensors,
    read_all_files,
    read_evaluation,
    read_evaluations,
    train,
)

from dqn_tools.runs.logs import read_run
from dqn_tools.runs.metadata import hash_script

FLAGS = {"learning_starts": 10, "checkpoint_frequency": 20, "eval_frequency": 30, "log_frequency": 5}
EDITS = {
    "as released": ("released", []),
    "a comment": ("released", [("# ---- Algorithm", "# ---- My algorithm")]),
    "the logging": ("logging", [("else 60", "else 30")]),
    "the target": ("changed", [("td_target = batch.returns +", "td_target = 2 * batch.returns +")]),
}
RUN = Path("run")


class Killed(BaseException):
    """Like kill -9, it leaves the script no chance to save."""


class FaultInjector:
    """Applies events to the directory, and keeps a model of what it must contain."""

    def __init__(self, seed, monkeypatch):
        self.rng = random.Random(seed)
        self.monkeypatch = monkeypatch
        self.scripts = {
            name: import_patched_script(cartpole_ddqn, *edits, directory=name) for name, (_, edits) in EDITS.items()
        }
        self.edit = "as released"
        self.flags = {"total_timesteps": 50, "eval_episodes": 2}
        self.trained = []  # the edit behind each step that a checkpoint has held
        self.weights = None  # at the last of those
        self.produced = set()  # contents of the script copies
        self.evaluations = []  # the final ones
        self.deleted = set()
        self.is_consistent = True  # no kill can have come between a checkpoint and its config

    def start(self, stop_at=None, kill_at_write=math.inf, **changes):
        script = self.scripts[self.edit]
        select_action, write, write_indices = script.Agent.select_action, script.RunDirectory.write, count()

        def select_action_or_stop(agent, obs):
            if agent.step + 1 == stop_at:
                signal.raise_signal(signal.SIGTERM)
            return select_action(agent, obs)

        def write_or_kill(directory, name, content):
            if next(write_indices) >= kill_at_write:
                raise Killed
            write(directory, name, content)
            self.deleted.discard(name)
            if name == "checkpoint.pt":
                content = script.load_torch_data(content)
                self.trained += [self.edit] * (content["step"] - len(self.trained))
                assert content["step"] == len(self.trained), "the step decreased"
                self.weights = {name: tensor.clone() for name, tensor in content["q_network"].items()}
                self.produced.add(Path(script.__file__).read_bytes())

        with self.monkeypatch.context() as patch, suppress(Killed):
            patch.setitem(script.sys.modules, script.__name__, script)
            patch.setattr(script.Agent, "select_action", select_action_or_stop)
            patch.setattr(script.RunDirectory, "write", write_or_kill)
            try:
                train(script, **FLAGS | self.flags | changes)
            except SystemExit as outcome:
                assert outcome.code == 128 + signal.SIGTERM
                return "stopped"
            except script.RunError as error:
                return str(error)
            return "finished"
        return "killed"

    def run(self, **interruption):
        before = read_all_files(RUN)
        is_missing_files = not {"checkpoint.pt", f"checkpoint-{len(self.trained)}.replay"} <= before.keys()
        must_reject = is_missing_files and 0 < len(self.trained) < self.flags["total_timesteps"]
        must_reject |= "checkpoint.pt" in self.deleted
        outcome = self.start(**interruption)
        if must_reject:
            assert "cannot resume" in outcome and read_all_files(RUN) == before
            self.flags["total_timesteps"] = len(self.trained)
        else:
            assert outcome in ("finished", "stopped", "killed")
        if outcome == "finished":
            log = read_run(RUN)
            assert log.finished and log.steps == len(self.trained) >= self.flags["total_timesteps"]
            assert len(read_evaluation(RUN)["returns"]) == self.flags["eval_episodes"]
            assert "model.pt" in self.deleted or are_weights_equal(load_tensors(RUN), self.weights)
            self.evaluations.append(read_evaluation(RUN))
        if not must_reject:
            self.is_consistent = outcome != "killed"

    def stop(self):
        self.run(stop_at=len(self.trained) + self.rng.randint(1, 30))

    def kill(self):
        self.run(kill_at_write=self.rng.randrange(10))

    def extend(self):
        self.flags["total_timesteps"] += self.rng.choice([10, 30, 45])
        self.rng.choice([self.run, self.stop, self.kill])()

    def shorten(self):
        self.flags["total_timesteps"] = max(len(self.trained), 1)
        self.run()

    def edit_script(self):
        self.edit = self.rng.choice(list(EDITS))
        self.extend()

    def change_evaluation(self):
        self.flags["eval_episodes"] = self.rng.randint(1, 9)
        self.rng.choice([self.run, self.kill])()

    def change_hyperparameter(self):
        if (RUN / "config.json").exists():
            before = read_all_files(RUN)
            assert "gamma=0.99" in self.start(gamma=0.5) and read_all_files(RUN) == before

    def delete_file(self):
        redundant_file = "model.pt" if (RUN / "checkpoint.pt").exists() else "evaluation.json"
        pattern = self.rng.choice(
            [redundant_file, redundant_file, "evaluation.json", "evaluation.json", "*.replay", "checkpoint*"]
        )
        for path in list(RUN.glob(pattern)) if self.is_consistent and (RUN / "model.pt").exists() else []:
            self.produced.discard(path.read_bytes())
            self.deleted.add(path.name)
            path.unlink()

    def check(self):
        assert self.produced <= set(read_all_files(RUN).values())
        assert all(report in read_evaluations(RUN) for report in self.evaluations)
        if self.trained and "checkpoint.pt" not in self.deleted:
            assert are_weights_equal(load_tensors(RUN, "checkpoint.pt")["q_network"], self.weights)
        if not (self.trained and self.is_consistent):
            return
        assert "model.pt" in self.deleted or are_weights_equal(load_tensors(RUN), self.weights)
        log = read_run(RUN)
        assert log.steps == len(self.trained) and not log.error
        hashes = [
            source_hash
            for source_hash, _ in groupby(hash_script(Path(self.scripts[edit].__file__)) for edit in self.trained)
        ]
        assert len(hashes) == len(list(groupby(EDITS[edit][0] for edit in self.trained)))
        assert [part.split()[0] for part in log.settings["source"].split(" then ")] == hashes
        if log.finished:
            assert (read_evaluation(RUN)["step"], read_evaluation(RUN)["mean_return"]) == (log.steps, log.mean_return)
            assert len(read_evaluation(RUN)["returns"]) == log.flags["eval_episodes"]


@pytest.mark.parametrize("seed", range(3))
def test_random_event_sequence(seed, monkeypatch):
    injector = FaultInjector(seed, monkeypatch)
    events = "run stop kill extend shorten edit_script change_evaluation change_hyperparameter delete_file"
    for event in injector.rng.choices(events.split(), k=25):
        print(event)
        getattr(injector, event)()
        injector.check()
