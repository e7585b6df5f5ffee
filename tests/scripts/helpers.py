"""Arguments for short runs, edited copies of the scripts, and readers of run directories."""

import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from documents import read_page
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import cartpole_ddqn
import double_dqn_atari
import dqn_atari
import dueling_ddqn_per_atari
from dqn_extras import ddqn_vizdoom, macro_ddqn_vizdoom, maddpg_per, rainbow_atari

RECIPE_PAGE = read_page("recipes.md")
RECIPES = re.findall(r"^### (.*)", RECIPE_PAGE, re.MULTILINE)
ATARI = [dqn_atari, double_dqn_atari, dueling_ddqn_per_atari, rainbow_atari]
DOOM = [ddqn_vizdoom, macro_ddqn_vizdoom]
BREAKOUT = {"env_id": "BreakoutNoFrameskip-v4"}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
SCRIPTS = [*ATARI, cartpole_ddqn, maddpg_per, *(pytest.param(script, marks=posix_only) for script in DOOM)]
# dqn_atari.py differs from double_dqn_atari.py only in its loss, which a test checks.
DISTINCT_LOOPS = SCRIPTS[1:]


class SmallNetwork(nn.Module):
    """Replaces a QNetwork on images, whose millions of weights make updates and checkpoints slow."""

    def __init__(self, args, num_actions, dtype=None):
        super().__init__()
        self.hidden = nn.Linear(args.obs_shape[0] * 4 * 4, 16)
        self.actions = nn.Linear(16, num_actions)

    def forward(self, obs):
        x = F.avg_pool2d(obs / 255, [size // 4 for size in obs.shape[2:]]).flatten(1)
        return self.actions(self.hidden(x.to(self.hidden.weight.dtype)).relu().float())


def get_test_id(value):
    return getattr(value, "__name__", None)


def raises_run_error(pattern):
    """Each script has its own RunError class."""
    return pytest.raises(RuntimeError, match=pattern, check=lambda error: type(error).__name__ == "RunError")


def make_flags(script, **changes):
    shared = {"run_dir": "run", "total_timesteps": 300, "learning_starts": 200, "buffer_size": 500, "batch_size": 4}
    shared["log_frequency"] = 100
    own = {"compile": False, "num_envs": 2, "hidden_sizes": (8,), "eval_max_frames": 100, "cuda": False}
    if hasattr(script.Args, "eval_max_frames"):
        shared["eval_episodes"] = 1  # each one has its own emulator
    if script.Args.env_id == BREAKOUT["env_id"]:
        shared["env_id"] = "toy_envs:Drift-v0"  # a run loads a ROM five times
    if hasattr(script.Args, "n_atoms"):
        shared["network"] = "small"
    return shared | {name: value for name, value in own.items() if hasattr(script.Args, name)} | changes


def make_args(script, **changes):
    return script.Args(**make_flags(script, **changes))


def train(script, **changes):
    return script.train(make_args(script, **changes))


def load_run(script, **changes):
    """Return the agent and the replay buffer of the run in "run"."""
    args = make_args(script, **changes)
    script.check(args)
    agent = script.Agent(args)
    return agent, script.RunDirectory(args).load_checkpoint(agent)


def make_random_replay(script, args, num_actions):
    rng = np.random.default_rng(0)
    replay = script.make_replay_buffer(args)
    for step in range(20):
        frames = rng.integers(256, size=(args.num_envs, *replay.frame_shape), dtype=np.uint8)
        actions = rng.integers(num_actions, size=args.num_envs)
        replay.add(frames, actions, rng.random(args.num_envs), [False] * args.num_envs, [step == 0] * args.num_envs)
    return replay


def import_patched_script(script, *edits, directory="edited"):
    """A copy of the script, imported, with each (old, new) replaced. The old text must occur once."""
    source = Path(script.__file__).read_text(encoding="utf-8")
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = Path(directory, Path(script.__file__).name).resolve()
    path.parent.mkdir(exist_ok=True)
    path.write_text(source, encoding="utf-8")
    module = sys.modules[f"{directory}_script"] = ModuleType(f"{directory}_script")
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


def apply_recipe(title, script=double_dqn_atari, is_small=False):
    """Return a copy of the script with the edit that docs/recipes.md shows under `title`.

    With `is_small` it gets a SmallNetwork, unless the edit depends on the layers.
    """
    diff = re.search(rf"## {title}\n.*?```diff\n(.*?)```", RECIPE_PAGE, re.DOTALL)[1]
    hunks = [hunk.splitlines(keepends=True) for hunk in diff.split("@@\n")]
    edits = [["".join(line[1:] for line in hunk if line[0] != other) for other in "+-"] for hunk in hunks]
    module = import_patched_script(script, *edits)
    if is_small and not re.search(r"\.network\b|nn\.", diff):
        module.QNetwork = SmallNetwork
    return module


def append_line(old, new):
    """An edit for `import_patched_script`."""
    return old, f"{old}{new}\n"


def read_scalars(directory):
    """tag -> [(step, value)], as TensorBoard shows them."""
    events = EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def read_config(directory="run"):
    return json.loads(Path(directory, "config.json").read_text())


def read_evaluation(directory):
    return json.loads(Path(directory, "evaluation.json").read_text())


def read_evaluations(directory):
    return [json.loads(line) for line in Path(directory, "evaluations.jsonl").read_text().splitlines()]


def load_tensors(directory, name="model.pt"):
    return torch.load(Path(directory, name), weights_only=True)


def are_weights_equal(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def flatten_weights(network):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in network.parameters()])


def read_all_files(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
