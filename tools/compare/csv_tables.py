"""Reads CSV files as spreadsheets save them in any locale, and writes ones that spreadsheets read correctly."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dqn_tools.console import exit_with_error, print_warning

NUMERIC_COLUMNS = "step", "score", "low", "high"


@dataclass
class Row:
    location: str  # the file and line, for error messages
    cells: dict[str, str]
    numbers: dict[str, float]


def parse_table(path: Path, columns: Sequence[str]) -> tuple[str, list[Row]]:
    """Return the delimiter, and the rows below the first line that names `columns`. Titles may precede that line."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        exit_with_error(f"{path} is not UTF-8 text; save it as CSV UTF-8")
    missing = list(columns)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [" ".join(cell.split()) for cell in cells]) for cells in reader]
        except csv.Error as error:
            exit_with_error(f"{path}, line {reader.line_num}: {error}")
        for index, (_, cells) in enumerate(lines):
            header = [re.sub(r"[ -]", "_", cell.lower()) for cell in cells]
            missing = min(missing, [name for name in columns if name not in header], key=len)
            if not missing:
                return delimiter, parse_rows(header, lines[index + 1 :], columns, path)
    exit_with_error(
        f"{path}: a line must name the columns {', '.join(columns)}, and the file lacks {', '.join(missing)}"
    )


def parse_rows(header: list[str], lines: list[tuple[int, list[str]]], columns: Sequence[str], path: Path) -> list[Row]:
    if duplicates := [name for name in columns if header.count(name) > 1]:
        exit_with_error(f"{path} has two columns named {duplicates[0]}")
    width, rows = max(index for index, name in enumerate(header) if name) + 1, []
    for line, cells in lines:
        if not any(cells):
            continue
        if len(cells) < width or any(cells[width:]):
            exit_with_error(
                f"{path}, line {line}: {cells} must have {width} cells; quote any cell that contains the delimiter"
            )
        named = {name: cell.removeprefix("'") for name, cell in zip(header, cells, strict=False)}
        if empty := [name for name in ("label", "env_id") if named.get(name) == ""]:
            exit_with_error(f"{path}, line {line}: the {empty[0]} is empty")
        rows.append(Row(f"{path}, line {line}", named, {}))
    return rows or exit_with_error(f"{path} has no rows below its header")


def parse_number(text: str, decimal_separator: str, column: str) -> float | None:
    """Return None unless `text` is a number with this decimal separator. The other one may group thousands."""
    text = text.replace("\N{MINUS SIGN}", "-")
    grouping, point = (
        f"[{'.' if decimal_separator == ',' else ','} '\N{RIGHT SINGLE QUOTATION MARK}]",
        re.escape(decimal_separator),
    )
    integer = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)"
    if not re.fullmatch(rf"[+-]?({integer}({point}\d*)?|{point}\d+)([eE][+-]?\d{{1,2}})?", text):
        return None
    if column == "step" and re.fullmatch(rf"-.*|\d{{1,3}}{point}\d{{3}}", text):  # 100.000 is never step 100
        return None
    return float(re.sub(grouping, "", text).replace(decimal_separator, "."))


def read_rows(path: Path, columns: Sequence[str]) -> list[Row]:
    """A file has one decimal separator. A number that is still ambiguous given all the others is rejected."""
    delimiter, rows = parse_table(path, columns)
    if unscored := [row for row in rows if "score" in columns and not row.cells["score"]]:
        print_warning(f"Skipped rows without a score: {len(unscored)}, the first at {unscored[0].location}")
        rows = [row for row in rows if row.cells["score"]]
    cells = [(row, name, row.cells[name]) for row in rows for name in NUMERIC_COLUMNS if name in columns]
    separators, deciding_text = ".,", ""
    for row, name, text in cells:
        possible = "".join(separator for separator in ".," if parse_number(text, separator, name) is not None)
        if not possible:
            exit_with_error(f"{row.location}: the {name} {text!r} must be a plain number, such as 1200 or 12.5")
        if not set(possible) & set(separators):
            exit_with_error(
                f"{row.location}: {text!r} and {deciding_text} disagree on the decimal separator; "
                "remove the thousands separators"
            )
        if len(possible) < len(separators):
            separators, deciding_text = possible, repr(text)
    for row, name, text in cells:
        values = [value for separator in separators if (value := parse_number(text, separator, name)) is not None]
        is_standard_csv = delimiter == "," and "," not in text
        if values[0] != values[-1] and not is_standard_csv:
            small, large = sorted(values, key=abs)
            exit_with_error(f"{row.location}: {text!r} may be {large:.0f} or {small:.4f}; write it as one of those")
        row.numbers[name] = values[0]
    return rows


def escape_csv_cell(text: str) -> str:
    """A spreadsheet reads =A1 as a formula and 3-4 as a date, unless an apostrophe comes first."""
    is_integer = re.fullmatch(r"0|[1-9]\d*", text)
    return text if not text or text[0].isalpha() or text[0] == "/" or is_integer else f"'{text}"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """None and NaN become empty cells."""

    def format_cell(value: object) -> object:
        if isinstance(value, float):
            return None if math.isnan(value) else float(value)
        return escape_csv_cell(value) if isinstance(value, str) else value

    with open(path, "w", encoding="utf-8-sig", newline="") as file:  # the BOM tells Excel that this is UTF-8
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(map(format_cell, row) for row in rows)
