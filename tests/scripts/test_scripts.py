"""The scripts as files: within their token limits, identical where they overlap, and self-contained."""

import ast
import io
import re
import shutil
import sys
import tokenize
from importlib.metadata import version
from pathlib import Path

import pytest
from documents import ROOT
from helpers import DOOM, SCRIPTS, get_test_id, read_config, read_evaluation
from helpers import dueling_ddqn_per_atari as dueling
from processes import build_command, run_command

from dqn_extras import minimal_dqn_atari, next_frame_vizdoom
from dqn_tools import copy_shared
from dqn_tools.copy_shared import Script

TOKEN_LIMITS = {
    "double_dqn_atari.py": 10_900,
    "dqn_atari.py": 10_900,
    "dueling_ddqn_per_atari.py": 11_400,
    "cartpole_ddqn.py": 7600,
    "extras/rainbow_atari.py": 12_500,
    "extras/ddqn_vizdoom.py": 11_200,
    "extras/macro_ddqn_vizdoom.py": 11_200,
    "extras/maddpg_per.py": 9300,
    "extras/next_frame_vizdoom.py": 4900,
}
LAYOUT_TOKENS = {"COMMENT", "NL", "NEWLINE", "INDENT", "DEDENT", "ENDMARKER"}
MINIMAL = "extras/minimal_dqn_atari.py"  # it shares no definitions
SOURCES = copy_shared.read_scripts()


def read_source(script):
    return Path(script.__file__).read_text(encoding="utf-8")


def count_tokens(source):
    """Without comments, newlines and indentation."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return sum(tokenize.tok_name[token.type] not in LAYOUT_TOKENS for token in tokens)


def test_every_script_is_listed():
    paths = [*ROOT.glob("*.py"), *ROOT.glob("extras/*.py")]
    scripts = {path.relative_to(ROOT).as_posix() for path in paths if b"class Args" in path.read_bytes()}
    assert scripts - {MINIMAL} == set(SOURCES) == set(TOKEN_LIMITS)


@pytest.mark.parametrize("path", TOKEN_LIMITS)
def test_token_limit_and_single_import_block(path):
    assert count_tokens(SOURCES[path]) <= TOKEN_LIMITS[path]
    is_import = [isinstance(node, ast.Import | ast.ImportFrom) for node in ast.parse(SOURCES[path]).body[1:]]
    assert is_import == sorted(is_import, reverse=True)


def test_readme_gives_true_line_counts():
    rows = re.findall(r"\]\((\S+\.py)\) \| ([\d,]+) \|", (ROOT / "README.md").read_text(encoding="utf-8"))
    sources = SOURCES | {MINIMAL: read_source(minimal_dqn_atari)}
    assert dict(rows) == {path: f"{len(source.splitlines()):,}" for path, source in sources.items()}


def test_minimal_script_is_short_and_self_contained():
    source = read_source(minimal_dqn_atari)
    assert len(source.splitlines()) <= 220 and count_tokens(source) <= 1800
    assert re.findall(r"^(?:from|import) (dqn_\w+)", source, re.MULTILINE) == ["dqn_replay"]


def test_shared_definitions_are_identical():
    assert copy_shared.copy_definitions(SOURCES, copy_shared.SCRIPTS) == SOURCES, "run python tools/copy_shared.py"


def test_own_names_exist():
    for path, script in copy_shared.SCRIPTS.items():
        names = copy_shared.find_definitions(SOURCES[path]).keys()
        assert set(script.own_names.split()) <= names | {name.partition(".")[0] for name in names}, path


def test_copy_takes_nearest_base_and_keeps_own_definitions():
    def make_source(constant, method, function):
        return f"N = {constant}\nclass A:\n    @property\n    def f(self): {method}\n@cache\ndef g():\n    {function}\n"

    scripts = {"a": Script(None, ""), "b": Script("a", "A"), "c": Script("b", "N"), "d": Script("a", "g")}
    sources = {path: make_source(*[index] * 3) for index, path in enumerate(scripts)}
    expected = {"a": (0, 0, 0), "b": (0, 1, 0), "c": (2, 1, 0), "d": (0, 0, 3)}
    assert copy_shared.copy_definitions(sources, scripts) == {path: make_source(*expected[path]) for path in scripts}


def test_dqn_differs_from_double_dqn_only_in_target():
    plain, double = (SOURCES[path].split('"""', 2)[2].splitlines() for path in ("dqn_atari.py", "double_dqn_atari.py"))
    rest = [[line for line in lines if not re.match(r" +next_(values|actions) = ", line)] for lines in (plain, double)]
    assert rest[0] == rest[1]


@pytest.mark.parametrize("script", SCRIPTS, ids=get_test_id)
def test_standalone_copy_trains(script):
    imported = set(re.findall(r"^ *(?:from|import) (\w+)", read_source(script), re.MULTILINE))
    assert not imported & {path.name.removesuffix(".py") for path in [*ROOT.iterdir(), *ROOT.glob("*/*.py")]}
    shutil.copy(script.__file__, "mine.py")
    changes = {"num_envs": 1, "eval_max_steps": 2} if script in DOOM else {}
    run_command(
        [*build_command(script, "mine.py", run_dir=None, learning_starts=20, **changes), "--total_timesteps", "24"]
    )
    (directory,) = Path("runs").glob("*__mine__1__*")
    assert read_evaluation(directory)["step"] == 24
    assert read_config(directory)["versions"]["torch"] == version("torch")


@pytest.mark.parametrize("script", [*SCRIPTS, next_frame_vizdoom, minimal_dqn_atari], ids=get_test_id)
def test_every_flag_has_help(script):
    flags = re.findall(
        r"^    (\w+): .* = .*?(  # .*)?$", read_source(script).split("# ---- Algorithm")[0], re.MULTILINE
    )
    assert {name for name, comment in flags if comment} - {"obs_shape"} == set(vars(script.Args()))


def test_help_and_one_line_error(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--help"])
    with pytest.raises(SystemExit):
        dueling.main()
    assert "steps between updates" in capsys.readouterr().out

    monkeypatch.setattr(sys, "argv", build_command(dueling, load_model="absent.pt"))
    with pytest.raises(SystemExit, match=r"^error: cannot load absent\.pt: .*'absent\.pt'$"):
        dueling.main()
