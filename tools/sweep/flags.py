"""Parses and formats the flags that a sweep passes to its scripts."""

import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from dqn_tools.console import exit_with_error


def split_arguments(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        exit_with_error(f"{text!r}: {str(error).lower()}")


def get_flag_name(flag: str) -> str:
    return flag.removeprefix("--").partition("=")[0].replace("_", "-").removeprefix("no-")


def get_flag_names(arguments: Iterable[str]) -> list[str]:
    return [get_flag_name(argument) for argument in arguments if argument.startswith("--")]


def format_flag(name: str, value: Any) -> list[str]:
    """Return the arguments that tyro parses to `value`, which is a JSON value."""
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, dict):
        value = list(chain.from_iterable(value.items()))
    return [f"--{name}", *map(str, value)] if isinstance(value, list) else [f"--{name}={value}"]


def parse_grid_axis(entry: str) -> list[list[str]]:
    """Return the flags for each value of one --grid entry."""
    name, _, value_list = entry.partition("=")
    values = [value.strip() for value in value_list.split(",")]
    if not (re.fullmatch(r"\w[\w.-]*", name) and all(values)):
        exit_with_error(f"--grid takes NAME=VALUE,VALUE, as in learning-rate=1e-4,3e-4, got {entry!r}")
    booleans = {"true": True, "false": False}
    return [format_flag(name, booleans.get(value.lower(), split_arguments(value))) for value in values]


def validate_flag_names(fixed_flags: list[str], grid: Sequence[str]) -> None:
    fixed_names, grid_names = get_flag_names(fixed_flags), [get_flag_name(entry) for entry in grid]
    if reserved := {*fixed_names, *grid_names} & {"env-id", "seed", "run-dir"}:
        exit_with_error(f"the sweep sets --{min(reserved)} itself; use --env-ids, --seeds and --out")
    if duplicates := [name for name in grid_names if name in fixed_names or grid_names.count(name) > 1]:
        exit_with_error(f"--grid varies --{duplicates[0]}, so it cannot be given a second time")
