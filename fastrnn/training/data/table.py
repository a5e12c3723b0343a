"""Split a TSV, CSV or JSON Lines file into rows of cells.

`pandas.read_csv` and a plain `csv.reader` must either trust quotes, and let a stray one swallow
the rows after it, or ignore them all. Published pair files need both, so this goes line by line.
"""

import csv
import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fastrnn.errors import InputError

MAX_CHARACTERS = 1_000_000_000
MAX_LINE = 100_000
TITLE_ROWS = 20  # above a header
_MAX_LINES_IN_ROW = 100
_SEPARATORS = "\t;|,"


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path) -> list[Row]:
    """Return the rows that hold anything. The keys of JSON Lines become a header row."""
    lines = _read_lines(path)
    sample = list(islice(filter(str.strip, lines), 200))
    if not sample:
        return []
    if sample[0].lstrip().startswith(('{"', '{ "')) or ".json" in "".join(path.suffixes).lower():
        rows = _json_rows(path, lines)
    else:
        rows = _delimited_rows(lines, *_dialect(sample))
    return [row for row in rows if any(row.cells)]


def cell_key(name: str) -> str:
    """Return a heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def show_cells(cells: list[str]) -> str:
    return ", ".join(repr(cell[:30]) for cell in cells[:12])


def require_width(path: Path, row: Row, needed: int, width: int) -> None:
    # An unquoted separator inside a sentence shifts every later cell.
    if len(row.cells) < needed or any(row.cells[width:]):
        raise InputError(
            f"{path}, row {row.line}: expected {width} columns, found {len(row.cells)}: "
            + show_cells(row.cells)
        )


def _read_lines(path: Path) -> list[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    lines: list[str] = []
    size = 0
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            while line := file.readline(MAX_LINE + 1):
                size += len(line)
                if len(line) > MAX_LINE:
                    raise InputError(f"{path}, row {len(lines) + 1}: over {MAX_LINE:,} characters")
                if size > MAX_CHARACTERS:
                    raise InputError(f"{path}: over {MAX_CHARACTERS:,} characters")
                lines.append(line.rstrip("\n"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8 CSV or TSV") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return lines


def _json_rows(path: Path, lines: list[str]) -> Iterator[Row]:
    records = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(f"{path}, row {number}: not one JSON object: {line[:60]!r}")
            records[number] = record
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    yield Row(0, keys)
    for number, record in records.items():
        cells = ("" if record.get(key) is None else str(record[key]).strip() for key in keys)
        # JSON can spell half an emoji, which no tokenizer takes.
        yield Row(number, [cell.encode(errors="replace").decode() for cell in cells])


def _dialect(sample: list[str]) -> tuple[str, int]:
    """Return the separator that cuts most lines into the same number of cells, and that number."""
    candidates = []
    for separator in _SEPARATORS:
        widths = [len(_unquote(line, separator) or line.split(separator)) for line in sample]
        counts = Counter(width for width in widths if width > 1)
        width, votes = counts.most_common(1)[0] if counts else (1, 0)
        # Sentences hold commas and semicolons, but hardly ever tabs.
        tabbed = separator == "\t" and 2 * counts.total() > len(sample)
        candidates.append(((tabbed, votes, width), separator, width))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _unquote(text: str, separator: str) -> list[str] | None:
    """Return the cells of one well-quoted row, or None."""
    if '"' not in text:
        return text.split(separator)
    try:
        return next(csv.reader([text], delimiter=separator, strict=True, skipinitialspace=True))
    except csv.Error:
        return None


def _delimited_rows(lines: list[str], separator: str, width: int) -> Iterator[Row]:
    def alone(line: str) -> list[str]:
        quoted = _unquote(line, separator)
        if quoted is not None and len(quoted) >= width:
            return quoted
        plain = line.split(separator)
        return plain if quoted is None or len(plain) == width else quoted

    # A file that quotes its separators has no stray quotes: its writer would have quoted those too.
    quotes = any(
        line.count(separator) >= width == len(_unquote(line, separator) or ()) for line in lines
    )

    def spanning(start: int) -> tuple[list[str], int] | None:
        """Close an open quote on a later line, unless a stray one would merge two whole rows."""
        whole = 0
        for end in range(start, min(start + _MAX_LINES_IN_ROW, len(lines))):
            whole += len(alone(lines[end])) == width
            if whole > 1 and not quotes:
                return None
            if cells := _unquote("\n".join(lines[start : end + 1]), separator):
                return (cells, end) if len(cells) == width else None
        return None

    start = 0
    while start < len(lines):
        line = lines[start]
        unclosed = '"' in line and _unquote(line, separator) is None
        cells, end = (spanning(start) if unclosed else None) or (alone(line), start)
        yield Row(start + 1, [cell.strip() for cell in cells])
        start = end + 1
