"""Read named columns from a table."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from fastrnn.errors import InputError
from fastrnn.training.data.table import (
    TITLE_ROWS,
    Row,
    Table,
    TableSource,
    cell_key,
    read_table,
    show_cells,
)
from fastrnn.training.settings import Columns

# By decimal mark. The other mark may part the thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other} \xa0\u202f]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"(e(-\d+|\+?[12]?\d\d?))?|nan",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}


def read_columns(
    path: TableSource,
    texts: Sequence[str],
    numbers: Collection[str] = (),
    *,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> dict[str, list[Any]]:
    """Return the columns `texts` as strings and `numbers` as floats, NaN in an empty cell.

    The table may have any form that `read_pairs` takes, but needs a header. `decimal` is "." or
    ",", for numbers that leave it open.
    """
    if decimal not in (None, *_NUMBERS):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}")
    table, names = read_table(path, Columns(encoding=encoding, sheet=sheet)), [*texts, *numbers]
    headers = [Row(0, table.keys)] if table.keys else table.rows[:TITLE_ROWS]
    for header in headers:
        keys = [cell_key(cell) for cell in header.cells]
        if all(keys.count(cell_key(name)) == 1 for name in names):
            break
    else:
        found = show_cells(headers[0].cells) if headers else "no rows"
        raise table.error(None, f"expected a header with {', '.join(names)}; found {found}")
    rows = [row for row in table.rows if row.line > header.line and row.cells != header.cells]
    if not rows:
        raise table.error(None, "no rows under the header")

    def cells(name: str) -> list[str]:
        place, lenient = keys.index(cell_key(name)), table.keys and name in numbers
        return [row.cells[place] if lenient else table.cell(row, place, len(keys)) for row in rows]

    columns: dict[str, list[Any]] = {name: cells(name) for name in names}
    mark = _decimal_mark(table, rows, {name: columns[name] for name in numbers}, decimal)
    plain = str.maketrans({**dict.fromkeys("., \xa0\u202f", ""), mark: "."})
    return columns | {n: [float(c.translate(plain) or "nan") for c in columns[n]] for n in numbers}


def _decimal_mark(
    table: Table, rows: list[Row], columns: dict[str, list[str]], given: str | None
) -> str:
    """Return the one mark under which every number can be read."""
    marks, unsettled = {given} if given else set(_NUMBERS), None
    for name, cells in columns.items():
        for row, cell in zip(rows, cells, strict=True):
            if not cell or cell.isdecimal():
                continue
            fitting = {mark for mark in marks if _NUMBERS[mark].fullmatch(cell)}
            where = f"{table.name}, row {row.line}, {name}: {cell[:60]!r}"
            if not fitting:
                form = f" with the decimal mark {min(marks)!r}" * (len(marks) == 1)
                raise InputError(f"{where} is not a plain number{form}")
            marks = fitting
            # Where commas part the cells, or a format has numbers of its own, a dot is decimal.
            if "," in cell or ("." in cell and table.separator not in ("", ",")):
                unsettled = unsettled or where
    if len(marks) > 1 and unsettled:
        raise InputError(f"{unsettled} may mark decimals or thousands; say which with decimal=")
    return max(marks)
