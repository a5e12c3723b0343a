"""Split CSV and TSV text into rows."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise

Record = tuple[int, list[str]]  # the line on which it starts, and its cells

_SEPARATORS = "\t;|,"  # of equals the first wins, since sentences are likelier to hold the last
_SAMPLE_LINES = 1000
_LINES_IN_A_DAMAGED_ROW = 100

csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # only used cells have a limit


def split_lines(text: str) -> list[str]:
    """Keep the line ends. A quoted one becomes "\\n" only if the whole file is from Windows."""
    if text.count("\n") == text.count("\r\n"):
        text = text.replace("\r\n", "\n")
    return io.StringIO(text, newline="").readlines()


def records(lines: list[str], separator: str) -> list[Record]:
    """Read by the standard parser, or row by row where that meets a stray quote."""
    width = _dialect(lines, separator)[1]
    with suppress(csv.Error):
        found = list(_standard(lines, separator))
        if len(found) == len(lines) or not _all_whole_rows(lines, separator, width):
            return found
    return list(_forgiving(lines, separator, width))


def _all_whole_rows(lines: list[str], separator: str, width: int) -> bool:
    """Two stray quotes can pass for one cell. But no real cell holds whole labelled rows."""
    rows = [line.split(separator) for line in lines if line.strip()]
    if width < 3 or any(len(row) != width for row in rows):
        return False
    columns = ({cell.rstrip() for cell in column[1:]} for column in zip(*rows, strict=True))
    return separator == "\t" or any(cells == {"0", "1"} for cells in columns)


def find_separator(lines: list[str]) -> str:
    """Return the separator under which most lines fall into rows of one width."""
    return max(_SEPARATORS, key=lambda separator: _dialect(lines, separator))


def _standard(lines: Iterable[str], separator: str) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    start = 1
    for cells in reader:
        yield start, cells
        start = reader.line_num + 1


def _dialect(lines: list[str], separator: str) -> tuple[int, int]:
    """Return how many of the first lines lie in rows of the commonest width, and that width."""
    parsed = [(0, list[str]())]
    with suppress(csv.Error):
        for record in _standard(lines, separator):
            parsed.append(record)
            if record[0] > _SAMPLE_LINES:
                break
        else:
            parsed.append((len(lines) + 1, []))
    well_formed = Counter[int]()
    for (start, cells), (end, _) in pairwise(parsed):
        well_formed[len(cells)] += min(end, _SAMPLE_LINES + 1) - start
    if parsed[-1][0] <= min(len(lines), _SAMPLE_LINES):  # the parser gave up
        well_formed = Counter(len(_alone(line, separator, 0)) for line in lines[:_SAMPLE_LINES])
    return max(
        ((count, width) for width, count in well_formed.items() if width > 1), default=(0, 1)
    )


def _first(lines: list[str], separator: str) -> tuple[list[str], int]:
    """Return the first row and its number of lines, or nothing if it is not well quoted."""
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return [], 0


def _alone(line: str, separator: str, width: int) -> list[str]:
    quoted, plain = _first([line], separator)[0], line.split(separator)
    return plain if not quoted or len(quoted) < width == len(plain) else quoted


def _forgiving(lines: list[str], separator: str, width: int) -> Iterator[Record]:
    """A quote spans lines only if that makes one whole row, and swallows no second one."""
    alone, start = partial(_alone, separator=separator, width=width), 0
    while start < len(lines):
        cells, count = _first(lines[start : start + _LINES_IN_A_DAMAGED_ROW], separator)
        spanned = lines[start : start + count] * (count > 1)
        if len(cells) != width or sum(len(alone(line)) == width for line in spanned) > 1:
            cells, count = alone(lines[start]), 1
        yield start + 1, cells
        start += count
