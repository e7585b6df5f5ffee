"""Labels in Markdown and LaTeX tables."""

import pytest

from dqn_tools.compare.label_math import find_math_labels
from dqn_tools.compare.table_formats import Table, format_latex, format_markdown


def format_latex_label(label, math_labels=()):
    lines = format_latex({"scores": Table([["env"], [label]])}, math_labels).splitlines()
    return lines[lines.index(r"\midrule") + 1].removesuffix(r" \\")


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("a_b&c#d%", r"a{\_}b{\&}c{\#}d{\%}"),
        (r"\input{x}$y$", r"{\textbackslash}input{\{}x{\}}{\$}y{\$}"),
        ("[1]*", "{[}1]{*}"),
        ("--no-x", "{-{}}-no-x"),
        ('|"`~', r'{\textbar}{\texttt{"}}{\textasciigrave}{\textasciitilde}'),
        ("DrQ(ε)<", r"DrQ({\ensuremath{\varepsilon}}){\ensuremath{<}}"),
    ],
)
def test_latex_label_is_text(label, expected):
    assert format_latex_label(label) == expected


def test_math_cannot_end_its_cell():
    label = "a_ $|x_1|<λ#$"
    assert format_latex_label(label, {label}) == r"a{\_} $|x_1|<{\ensuremath{\lambda}}{\#}$"
    assert format_markdown(Table([[label]]), {label}).splitlines()[0] == r"| a\_ $\vert x_1\vert \lt λ#$ |"


def test_name_with_unpaired_dollar_sign_is_text():
    assert find_math_labels(["a", "$5", "$a^ $ or $", r"\$5", "$x$"]) == {r"\$5", "$x$"}
