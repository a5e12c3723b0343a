"""Turn a file, a DataFrame or arrays into rows of text."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import chardet
import numpy as np
import pandas as pd

from fastrnn.errors import InputError
from fastrnn.training.data import delimited
from fastrnn.training.settings import Columns

MAX_BYTES = 1_000_000_000
MAX_CELL = 100_000
TITLE_ROWS = 20  # above a header
# Those that spreadsheets save. Among all that exist, a short file is often taken for another.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "gb18030", "big5hkscs", "cp932", "cp949"),
)

TableSource = str | PathLike[str] | Iterable[Any]  # the last is what pandas.DataFrame takes


class NotText(str):
    """A cell that may be passed on, but is no sentence or label: an object, a list, or absent."""


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    name: str  # for messages
    rows: list[Row]  # those that hold anything
    keys: list[str] | None = None  # the header, where the format keeps it apart
    separator: str = ""
    lines: list[str] | None = None  # of delimited text

    def error(self, row: Row | None, problem: str) -> InputError:
        return InputError(f"{self.name}{f', row {row.line}' if row else ''}: {problem}")

    def cell(self, row: Row, column: int, width: int) -> str:
        """Return a cell that must be text, in a row that must have `width` of them."""
        # An unquoted separator inside a sentence shifts every later cell.
        if len(row.cells) <= column or any(row.cells[width:]):
            found = f"{len(row.cells)}: {show_cells(row.cells)}"
            raise self.error(row, f"expected {width} columns, found {found}")
        cell = row.cells[column]
        if isinstance(cell, NotText) or len(cell) > MAX_CELL:
            name = repr(self.keys[column]) if self.keys else f"column {column + 1}"
            what = f"has over {MAX_CELL:,} characters"
            if isinstance(cell, NotText):
                what = f"holds {cell[:60]}, which is not text" if cell else "is missing"
            raise self.error(row, f"{name} {what}")
        return cell


def cell_key(name: str) -> str:
    """Return a heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def show_cells(cells: list[str]) -> str:
    return ", ".join(repr(cell[:30]) for cell in cells[:12])


def read_table(source: TableSource, options: Columns) -> Table:
    """Of `options`, this takes `encoding` and `sheet`."""
    if not isinstance(source, str | PathLike):
        try:
            frame = pd.DataFrame(source)
        except (TypeError, ValueError) as error:
            raise InputError(f"expected a file, a DataFrame or arrays: {error}") from error
        return _of_frame("the table", frame)
    path = Path(source)
    try:
        return _of_file(path, options)
    except InputError:
        raise
    except (LookupError, UnicodeError) as error:
        raise InputError(f"{path}: {error}; name its encoding with --encoding") from error
    except (OSError, EOFError, BadZipFile, RecursionError, ValueError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _of_file(path: Path, options: Columns) -> Table:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    _require_size(path, len(data))
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return _of_frame(str(path), pd.read_parquet(io.BytesIO(data)))
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _of_workbook(path, data, options.sheet)
    guess = chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS)
    text = data.decode(options.encoding or guess["encoding"] or "utf-8").removeprefix("\ufeff")
    suffixes = "".join(path.suffixes[-2:]).lower()
    if "json" in suffixes or re.match(r'\s*(\[\s*)?\{\s*"|\s*\[\s*\[\s*["\d]', text):
        return _of_json(path, text, "jsonl" in suffixes or "ndjson" in suffixes)
    lines = delimited.split_lines(text)
    separator = delimited.find_separator(lines)
    return Table(str(path), _rows(delimited.records(lines, separator)), None, separator, lines)


def _require_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path}: over {MAX_BYTES:,} bytes")


def _of_frame(name: str, frame: pd.DataFrame) -> Table:
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    keys = None if isinstance(frame.columns, pd.RangeIndex) else list(map(_text, frame.columns))
    rows = _rows(enumerate(frame.itertuples(index=False, name=None), 1))
    return Table(name, rows, keys or [""] * frame.shape[1])


def _of_workbook(path: Path, data: bytes, sheet: str | None) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    if data.startswith(b"PK"):
        _require_size(path, sum(part.file_size for part in ZipFile(io.BytesIO(data)).infolist()))
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        filled = [name for name in book.sheet_names if book.get_sheet_by_name(name).height]
    except CalamineError as error:
        raise InputError(f"{path}: not a workbook that can be read: {error}") from error
    chosen = [name for name in filled if sheet is None or name.casefold() == sheet.casefold()]
    if filled and len(chosen) != 1:
        raise InputError(f"{path}: choose one of the sheets {show_cells(filled)} with --sheet")
    cells = book.get_sheet_by_name(chosen[0]).to_python(skip_empty_area=False) if filled else []
    return Table(str(path), _rows(enumerate(cells, 1)))


def _of_json(path: Path, text: str, by_line: bool) -> Table:
    if not by_line or text.lstrip().startswith("["):
        try:
            content = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data" and text.strip():
                raise InputError(f"{path}, line {error.lineno}: bad JSON: {error.msg}") from error
        else:
            return _of_document(str(path), content)
    return _of_records(str(path), list(_json_lines(path, text)))


def _json_lines(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except ValueError as error:
            raise InputError(f"{path}, row {number}: not one JSON object: {line[:60]!r}") from error


def _of_document(name: str, content: Any) -> Table:
    """Take a list of rows, or any of pandas' orientations."""
    if isinstance(content, dict):
        kinds = set(map(type, content.values()))
        if isinstance(content.get("data"), list):
            keys = content.get("columns")
            content = [
                dict(zip(keys, row, strict=True)) if keys else row for row in content["data"]
            ]
        elif kinds == {dict} and not all(map(str.isdecimal, content)) or kinds == {list}:
            index = dict.fromkeys(k for column in content.values() for k in _by_row(column))
            columns = {key: _by_row(column) for key, column in content.items()}
            content = [{key: c[i] for key, c in columns.items() if i in c} for i in index]
        else:
            content = list(content.values()) if kinds == {dict} else [content]
    return _of_records(
        name, list(enumerate(content if isinstance(content, list) else [content], 1))
    )


def _by_row(column: Any) -> dict[Any, Any]:
    return column if isinstance(column, dict) else dict(enumerate(column))


def _of_records(name: str, records: list[tuple[int, Any]]) -> Table:
    if not any(isinstance(record, dict) for _, record in records):
        rows = _rows((n, r if isinstance(r, list) else [r]) for n, r in records)
        return Table(name, rows, [""] if all(len(row.cells) == 1 for row in rows) else None)
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{name}, row {number}: not one JSON object: {str(record)[:60]!r}")
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    rows = _rows((n, [record.get(key, NotText()) for key in keys]) for n, record in records)
    return Table(name, rows, list(map(_text, keys)))


def _rows(records: Iterable[tuple[int, Iterable[Any]]]) -> list[Row]:
    rows = (Row(number, list(map(_text, values))) for number, values in records)
    return [row for row in rows if any(row.cells)]


def _text(value: Any) -> str:
    if isinstance(value, NotText):
        return value
    if isinstance(value, str):  # JSON can spell half an emoji, which no tokenizer takes
        return (value if value.isascii() else value.encode(errors="replace").decode()).strip()
    if isinstance(value, dict | list | tuple | np.ndarray | bytes):
        return NotText(json.dumps(value, default=str))
    if pd.isna(value):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
