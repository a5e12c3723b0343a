"""Read single sentences: from a table, or one from each line."""

import csv
import re
from contextlib import suppress
from typing import NamedTuple

from fastrnn.errors import InputError
from fastrnn.training.data.layout import NAMES, Layout
from fastrnn.training.data.table import Row, Table, TableSource, cell_key, read_table
from fastrnn.training.settings import Columns


class Sentences(NamedTuple):
    texts: list[str]
    rows: list[int]  # where each stands in its table, from 1
    others: list[tuple[str, list[str]]]  # the table's other columns, by name


def read_sentences(source: TableSource, options: Columns, column: str | None) -> Sentences:
    """Take the column of sentences; or, from a table of pairs, each distinct one of both."""
    table = read_table(source, options)
    if table.lines is not None and not _is_tabular(table, column):
        table, options = _as_lines(table, options)
    layout = Layout.of(table, options, [column, options.text_a, options.text_b])
    if not layout.rows:
        raise table.error(None, "no sentences")
    try:
        roles, chosen = ["text"], layout.choose({"text": column})
    except InputError:
        pair = {"text_a": options.text_a, "text_b": options.text_b}
        # Two columns of text that are not named as a pair, and have no label, may be anything.
        named = any(NAMES["text_a"].fullmatch(cell_key(name)) for name in layout.names)
        chosen = []
        with suppress(InputError):
            chosen = layout.choose(pair if named else {**pair, "label": None})[:2]
        if column or not chosen:
            raise
        roles = list(pair)
    columns = [layout.texts(c) for c in chosen]
    layout.announce(roles, chosen)
    if len(chosen) == 2:
        first: dict[str, int] = {}
        for row, *texts in zip(layout.rows, *columns, strict=True):
            first |= {text: row.line for text in texts if text and text not in first}
        return Sentences(list(first), list(first.values()), [])
    kept = [i for i, text in enumerate(columns[0]) if text]
    others = [(name, [cells[i] for i in kept]) for name, cells in layout.others(chosen)]
    return Sentences([columns[0][i] for i in kept], [layout.rows[i].line for i in kept], others)


def _is_tabular(table: Table, column: str | None) -> bool:
    """Whether the separators are a table's, and not the commas of sentences."""
    widths = sorted(len(row.cells) for row in table.rows) or [1]
    width = widths[len(widths) // 2]
    if width == 1:
        return False
    keys = {
        cell_key(cell) for row in table.rows[:20] if len(row.cells) == width for cell in row.cells
    }
    if (
        column
        or table.separator == "\t"
        or any(n.fullmatch(k) for n in NAMES.values() for k in keys)
    ):
        return True
    # In a sentence a space follows a comma.
    spaced = sum(f"{table.separator} " in line for line in table.lines or ())
    regular = widths.count(width) >= 0.9 * len(widths)
    return regular and (".csv" in table.name.lower() or 2 * spaced < len(widths))


def _as_lines(table: Table, options: Columns) -> tuple[Table, Columns]:
    lines = table.lines or []
    rows = [Row(number, [line.strip()]) for number, line in enumerate(lines, 1)]
    if re.search(r"\.[ct]sv(\.gz)?$", table.name, re.IGNORECASE):  # a column, which may be quoted
        with suppress(csv.Error):
            reader = csv.reader(lines, delimiter="\x1f", strict=True)
            rows = [Row(reader.line_num, ["".join(cells).strip()]) for cells in reader]
    elif options.header is None:
        named = lines and NAMES["text"].fullmatch(cell_key(lines[0]))
        options = options._replace(header=bool(named))
    return Table(table.name, [row for row in rows if row.cells[0]]), options
