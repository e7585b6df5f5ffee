"""Every command and flag that the docs show exists."""

import dataclasses
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import tyro
from documents import ROOT

import double_dqn_atari
from dqn_tools import scripts
from dqn_tools.compare import command as compare
from dqn_tools.sweep import command as sweep
from dqn_tools.sweep import plan
from dqn_tools.sweep.flags import parse_grid_axis

PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
INSTALLED = scripts.find_installed_scripts()
TOOLS = {"dqn-compare": compare.Args, "dqn-script": scripts.Args, "dqn-sweep": sweep.Args}
OTHER_PROGRAMS_FLAGS = {"--extra", "--help", "--logdir", "--no-deps", "--target", "--torch-backend", "--with"}


def find_commands():
    for text in PAGES.values():
        for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
            for line in re.split(r"\n| && ", block.replace("\\\n", " ")):
                arguments = shlex.split(re.sub(r"^(uv run|python) ", "", line), comments=True)
                if arguments and (arguments[0] in TOOLS or arguments[0].endswith(".py")):
                    yield arguments


@pytest.fixture
def get_args_class(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")

    def get_args_class(program):
        """A user's own file is taken for a copy of a script."""
        name = Path(program).stem
        if program.startswith("benchmarks/"):
            return import_module(name).Args
        if name in INSTALLED:
            return import_module(f"dqn_extras.{name}" if INSTALLED[name].parent.name == "extras" else name).Args
        return TOOLS.get(program)

    return get_args_class


@pytest.mark.parametrize("command", list(find_commands()), ids=lambda command: command[0])
def test_command_parses(command, get_args_class):
    program, *arguments = command
    separator = arguments.index("--") if "--" in arguments else len(arguments)
    args = tyro.cli(get_args_class(program) or double_dqn_atari.Args, args=arguments[:separator])
    if program != "dqn-sweep":
        return

    args.scripts = tuple(entry for entry in args.scripts if Path(entry.split()[0]).stem in INSTALLED)
    args.scripts = tuple(re.sub(r"^(extras/)?(\w+)\.py", r"\2", entry) for entry in args.scripts)
    runs = plan.plan_runs(dataclasses.replace(args, env_ids=("Env-v0",), seeds=(1,)), arguments[separator + 1 :])
    for run in runs:
        assert tyro.cli(get_args_class(run.script.name), args=run.flags).env_id == "Env-v0"


def test_every_flag_exists(get_args_class):
    programs = [*TOOLS, *INSTALLED.keys() - {"sb3_replay"}]
    programs += [f"benchmarks/{path.name}" for path in ROOT.glob("benchmarks/*.py") if "class Args" in path.read_text()]
    flags = set(OTHER_PROGRAMS_FLAGS)
    for program in programs:
        for field in dataclasses.fields(get_args_class(program)):
            name = field.name.replace("_", "-")
            flags |= {f"--{name}", f"--no-{name}"} if "bool" in str(field.type) else {f"--{name}"}

    for page, text in PAGES.items():
        recipe_flags = {f"--{name.replace('_', '-')}" for name in re.findall(r"^\+    (\w+): ", text, re.MULTILINE)}
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*\w(?![\w*-])", text)) - flags - recipe_flags == set(), page


def test_clip_rewards_is_an_on_off_flag():
    flag_lists = [[], ["--clip-rewards"], ["--no-clip-rewards"], *parse_grid_axis("clip-rewards=true,false")]
    values = [tyro.cli(double_dqn_atari.Args, args=flags).clip_rewards for flags in flag_lists]
    assert values == [None, True, False, True, False]
