"""Formats the tables of a comparison as Markdown and as LaTeX."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pylatexenc.latexencode import RULE_REGEX, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

from dqn_tools.compare.label_math import convert_math_label
from dqn_tools.console import escape_markdown, format_markdown_table

LATEX_PREAMBLE = r"% Needs \usepackage{booktabs}."
EXTRA_LATEX_ESCAPES = {  # pattern -> replacement template, for what the library's rules leave unsafe
    r"\|": r"\\textbar",
    r'"': r'\\texttt{"}',
    r"`": r"\\textasciigrave",
    r"[\[*]": r"\g<0>",  # unless in braces, these modify the \\ that ends the previous row
    r"([-',])(?=\1)": r"\1{}",  # these pairs are ligatures
}
EXTRA_LATEX_RULE = UnicodeToLatexConversionRule(
    RULE_REGEX, [(re.compile(pattern), template) for pattern, template in EXTRA_LATEX_ESCAPES.items()]
)
LATEX_ENCODER = UnicodeToLatexEncoder(
    conversion_rules=[EXTRA_LATEX_RULE, "defaults"],
    replacement_latex_protection="braces-all",
    unknown_char_warning=False,
)


@dataclass
class Table:
    rows: Sequence[Sequence[str]]  # the first is the header
    caption: str = ""
    label_columns: int = 1  # the columns after these have numbers


def format_markdown(table: Table, math_labels: Collection[str]) -> str:
    """A cell is text, unless it is one of `math_labels`."""

    def format_cell(cell: str) -> str:
        if cell in math_labels:
            return convert_math_label(cell, escape_markdown, escape_markdown_math)
        return escape_markdown(cell)

    return f"{format_markdown_table(table.rows, format_cell)}\n\n{escape_markdown(table.caption)}".strip()


def escape_markdown_math(math: str) -> str:
    """Any | would end the cell, and < could start an HTML tag."""
    return math.replace(r"\|", r"\Vert ").replace("|", r"\vert ").replace("<", r"\lt ")


def escape_latex(text: str) -> str:
    return LATEX_ENCODER.unicode_to_latex(text)


def escape_latex_math(math: str) -> str:
    return re.sub(r"(?<!\\)[#%&]|[^\x00-\x7f]", lambda match: escape_latex(match[0]), math)


def format_latex_numbers(cell: str) -> str:
    return cell.replace("-", "$-$").replace("±", r"$\pm$")


def format_latex_row(cells: Sequence[str], label_columns: int, math_labels: Collection[str]) -> str:
    formatted = []
    for index, cell in enumerate(cells):
        if index >= label_columns:
            formatted.append(format_latex_numbers(cell))
        elif cell in math_labels:
            formatted.append(convert_math_label(cell, escape_latex, escape_latex_math))
        else:
            formatted.append(escape_latex(cell))
    return " & ".join(formatted) + r" \\"


def format_latex_table(name: str, table: Table, math_labels: Collection[str]) -> str:
    header, *rows = table.rows
    alignment = "l" * table.label_columns + "r" * (len(header) - table.label_columns)
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{escape_latex(table.caption)}}}",
        rf"\label{{tab:{name}}}",
        r"\smallskip",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        format_latex_row(header, len(header), math_labels),
        r"\midrule",
        *(format_latex_row(row, table.label_columns, math_labels) for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def format_latex(tables: Mapping[str, Table], math_labels: Collection[str]) -> str:
    """The text of a file to include in a document. Each key of `tables` becomes the label tab:KEY."""
    return "\n\n".join([LATEX_PREAMBLE, *(format_latex_table(*item, math_labels) for item in tables.items())])
