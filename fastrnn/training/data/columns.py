"""Read named columns from a table."""

import re
from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from fastrnn.errors import InputError
from fastrnn.training.data.table import TITLE_ROWS, cell_key, read_rows, require_width, show_cells

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_columns(
    path: str | PathLike[str], texts: Sequence[str], numbers: Collection[str] = ()
) -> dict[str, list[Any]]:
    """Return the columns `texts` as strings and `numbers` as floats, NaN in an empty cell.

    The file may have any form that `read_pairs` takes, but needs a header.
    """
    path, names = Path(path), [*texts, *numbers]
    rows = read_rows(path)
    wanted = [cell_key(name) for name in names]
    for start, header in enumerate(rows[:TITLE_ROWS], 1):  # noqa: B007
        keys = [cell_key(cell) for cell in header.cells]
        if all(keys.count(key) == 1 for key in wanted):
            break
    else:
        found = show_cells(rows[0].cells) if rows else "no rows"
        raise InputError(f"{path}: expected a header with {', '.join(names)}; found {found}")
    places = [keys.index(key) for key in wanted]
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for row in rows[start:]:
        if row.cells != header.cells:
            require_width(path, row, max(places) + 1, len(keys))
            for name, place in zip(names, places, strict=True):
                cell, where = row.cells[place], f"{path}, row {row.line}, {name}"
                columns[name].append(_number(cell, where) if name in numbers else cell)
    if not columns[names[0]]:
        raise InputError(f"{path}: no rows under the header")
    return columns


def _number(cell: str, where: str) -> float:
    if _THOUSANDS.fullmatch(cell):
        raise InputError(f"{where}: the comma in {cell!r} may mark decimals or thousands")
    if cell and not _NUMBER.fullmatch(cell):
        raise InputError(f"{where}: {cell[:60]!r} is not a plain number")
    return float(cell.replace(",", ".") or "nan")
