"""Command lines, errors and tables of the tools and benchmarks."""

import io
import re
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.util import find_spec
from typing import NoReturn, get_origin, get_type_hints

import tyro


def exit_with_error(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")


def print_warning(message: str) -> None:
    print(message, file=sys.stderr)


def merge_repeated_flags(arguments: Sequence[str], list_fields: Collection[str]) -> list[str]:
    """Turn `--seeds 1 --seeds 2` into `--seeds 1 2`. tyro would keep only the last occurrence."""
    segments: list[list[str]] = [[]]
    segment, segment_by_field = segments[0], dict[str, list[str]]()
    for argument in arguments:
        flag, has_value, value = argument.partition("=")
        if not argument.startswith("--"):
            segment.append(argument)
        elif (field := flag[2:].replace("-", "_")) in list_fields:
            if field not in segment_by_field:
                segments.append(segment_by_field.setdefault(field, [flag]))
            segment = segment_by_field[field]
            segment += [value] if has_value else []
        else:
            segments.append(segment := [argument])
    return [argument for segment in segments for argument in segment]


def parse_arguments[T](args_class: type[T], arguments: Sequence[str], description: str | None) -> T:
    list_fields = [name for name, hint in get_type_hints(args_class).items() if get_origin(hint) in (tuple, dict)]
    return tyro.cli(args_class, args=merge_repeated_flags(arguments, list_fields), description=description)


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Exit with the return value of `main`. I/O and subprocess errors print a message instead of a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack a label's characters
    try:
        raise SystemExit(main())
    except (OSError, subprocess.CalledProcessError) as error:
        exit_with_error(str(error))
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        exit_with_error(
            f'{", ".join(missing)} missing. Use pip install "onefile-dqn[{extra}]", or uv run --extra {extra}'
        )


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\|<>*`\[\]$~]|(?<!\w)_+|_+(?!\w)", lambda match: "\\" + "\\".join(match[0]), text)


def format_markdown_table(rows: Sequence[Sequence[str]], escape: Callable[[str], str] = escape_markdown) -> str:
    """The first row is the header. Markdown syntax in the cells is escaped."""
    rows = [[" ".join(escape(cell).split()) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])], *rows[1:]]
    padded = [[name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)] for name, *cells in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)
