"""Turn a file, a DataFrame or arrays into rows of text."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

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


class Typed(str):
    """A cell whose format gave it a type, as text."""

    value: Any = None


class NotText(Typed):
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
    encoding: str = "utf-8"
    from_file: bool = True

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
        return _of_frame("the table", frame)._replace(from_file=False)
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
    if path.suffix.lower() in (".bz2", ".xz", ".zst", ".7z"):
        raise InputError(f"{path}: unpack it first; of archives, only .gz is read")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _of_workbook(path, data, options.sheet)
    import chardet

    guess = chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS)
    encoding = options.encoding or guess["encoding"] or "utf-8"
    text = data.decode(encoding).removeprefix("\ufeff")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if "json" in suffix or re.match(r"\s*[\[{]", text):
        try:
            return _of_json(path, text, suffix in (".jsonl", ".ndjson"))._replace(encoding=encoding)
        except InputError:
            if "json" in suffix or re.match(r'\s*(\[\s*)?\{\s*".*[},][ \r]*$', text, re.MULTILINE):
                raise
    lines = delimited.split_lines(text)
    separator = delimited.find_separator(lines)
    rows = _rows(delimited.records(lines, separator))
    return Table(str(path), rows, None, separator, lines, encoding)


def _require_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path}: over {MAX_BYTES:,} bytes")


def _of_frame(name: str, frame: pd.DataFrame) -> Table:
    if any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index):
        frame = frame.reset_index(allow_duplicates=True)
    keys = None if isinstance(frame.columns, pd.RangeIndex) else list(map(_text, frame.columns))
    rows = _rows(enumerate(frame.itertuples(index=False, name=None), 1))
    return Table(name, rows, keys)


def _of_workbook(path: Path, data: bytes, sheet: str | None) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    if data.startswith(b"PK"):
        _require_size(path, sum(part.file_size for part in ZipFile(io.BytesIO(data)).infolist()))
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        filled = [name for name in book.sheet_names if book.get_sheet_by_name(name).height]
    except CalamineError as error:
        raise InputError(f"{path}: not a workbook; unpack an archive first ({error})") from error
    chosen = [name for name in filled if sheet is None or name.casefold() == str(sheet).casefold()]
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
        elif kinds in ({dict}, {list}):
            outer = {key: _by_row(inner) for key, inner in content.items()}
            inner = dict.fromkeys(key for entry in outer.values() for key in entry)
            if _holds_columns(outer, inner):
                outer = {i: {key: c[i] for key, c in outer.items() if i in c} for i in inner}
            content = [
                row if str(i).isdecimal() else {"index": i, **row} for i, row in outer.items()
            ]
    return _of_records(
        name, list(enumerate(content if isinstance(content, list) else [content], 1))
    )


def _holds_columns(outer: dict[str, dict[Any, Any]], inner: Collection[Any]) -> bool:
    """Rows are numbered, or mix text with numbers, or else outnumber the columns."""
    if all(str(key).isdecimal() for key in inner):
        return True
    mixed = ({type(v) for v in entry.values()} >= {str, int} for entry in outer.values())
    return not (all(map(str.isdecimal, outer)) or all(mixed) or len(outer) > len(inner) > 2)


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
    if isinstance(value, Typed):
        return value
    if isinstance(value, str):  # JSON can spell half an emoji, which no tokenizer takes
        return (value if value.isascii() else value.encode(errors="replace").decode()).strip()
    if isinstance(value, dict | list | tuple | np.ndarray | bytes):
        cell: Typed = NotText(json.dumps(value, ensure_ascii=False, default=str))
    elif pd.isna(value):
        return Typed()
    else:
        cell = Typed(int(value) if isinstance(value, float) and value.is_integer() else value)
    cell.value = value
    return cell
