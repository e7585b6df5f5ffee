r"""Math in the names given to --rename: the parts between dollar signs, as in Q($\lambda$). \$ is a dollar sign."""

import re
from collections.abc import Callable, Iterable

from matplotlib.mathtext import MathTextParser

from dqn_tools.console import exit_with_error

DELIMITER_PATTERN = r"(?<!\\)\$"
MATH_PATTERN = f"{DELIMITER_PATTERN}.*?{DELIMITER_PATTERN}"


def split_math(name: str) -> list[str]:
    """Text has the even indices and math the odd ones."""
    return re.split(DELIMITER_PATTERN, name)


def convert_math_label(name: str, convert_text: Callable[[str], str], convert_math: Callable[[str], str]) -> str:
    converted = []
    for index, part in enumerate(split_math(name)):
        if index % 2:
            converted.append(f"${convert_math(part)}$")
        else:
            converted.append(convert_text(part.replace(r"\$", "$")))
    return "".join(converted)


def find_math_labels(names: Iterable[str]) -> set[str]:
    """Return the names with a dollar sign, and reject invalid math. One with an unpaired delimiter is plain text."""
    math_labels = {name for name in names if "$" in name and len(split_math(name)) % 2 == 1}
    for name in sorted(math_labels):
        try:
            MathTextParser("path").parse(name)
        except ValueError as error:
            exit_with_error(f"--rename: the math in '{name}' is invalid; write \\$ for a dollar sign.{error}")
    return math_labels
