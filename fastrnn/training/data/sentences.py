"""Read single sentences: from a table, or one from each line."""

import csv
import re
from contextlib import suppress
from typing import NamedTuple

from fastrnn.errors import InputError
from fastrnn.training.data.layout import NAMES, Layout, label_key
from fastrnn.training.data.table import Row, Table, TableSource, cell_key, read_table
from fastrnn.training.settings import Columns

_TABLE_NAME = re.compile(r"\.[ct]sv(\.gz)?$", re.IGNORECASE)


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
    pair = {"text_a": options.text_a, "text_b": options.text_b}
    named = any(NAMES["text_a"].fullmatch(cell_key(name)) for name in layout.names)
    chosen: list[int] = []
    if not column and (named or any(pair.values())):
        chosen = layout.choose(pair)
    elif not column and not any(layout.names):
        with suppress(InputError):  # without names, only a label shows that it holds pairs
            chosen = layout.choose({**pair, "label": None})[:2]
    roles = list(pair) if chosen else ["text"]
    chosen = chosen or layout.choose({"text": column})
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
    full = [row.cells for row in table.rows if len(row.cells) == width]
    keys = list(map(cell_key, full[0]))
    named = any(name.fullmatch(key) for name in NAMES.values() for key in keys)
    labelled = any({*map(label_key, cells[1:])} == {"0", "1"} for cells in zip(*full, strict=True))
    if column or table.separator == "\t" or labelled:
        return True
    if _TABLE_NAME.search(table.name):
        return named or len(full) >= 0.9 * len(widths)
    return named and not any(" " in cell for cell in full[0])


def _as_lines(table: Table, options: Columns) -> tuple[Table, Columns]:
    lines = table.lines or []
    rows = [Row(number, [line.strip()]) for number, line in enumerate(lines, 1)]
    if _TABLE_NAME.search(table.name):  # a column, which may be quoted
        with suppress(csv.Error):
            reader = csv.reader(lines, delimiter="\x1f", strict=True)
            rows = [Row(reader.line_num, ["".join(cells).strip()]) for cells in reader]
    elif options.header is None:
        named = lines and NAMES["text"].fullmatch(cell_key(lines[0]))
        options = options._replace(header=bool(named))
    return table._replace(rows=[row for row in rows if row.cells[0]]), options
