"""Find a table's header, and the columns that hold its sentences and labels."""

import logging
import re
import unicodedata
from dataclasses import dataclass
from itertools import dropwhile

from fastrnn.errors import InputError
from fastrnn.training.data.table import TITLE_ROWS, NotText, Row, Table, cell_key, show_cells
from fastrnn.training.settings import Columns, option

log = logging.getLogger(__name__)

_TEXT = r"(text|sentence|sent|question|query|string|title|message|s|q|句子|文本|问题)"
NAMES = {
    "text_a": re.compile(rf"{_TEXT}(1|a|left)|1string|first|premise"),
    "text_b": re.compile(rf"{_TEXT}(2|b|right)|2string|second|hypothesis"),
    "label": re.compile(
        r"(gold)?labels?|(is)?(duplicate|paraphrase|same|similar|match)|quality|target"
        r"|verdict|gold|y|标签"
    ),
    "text": re.compile(r"(text|sentence|question|query|title|message|句子|文本|问题)s?"),
}
_ID = re.compile(r"(?i:(.*[\W_])?q?id[sx]?\d?|index|uuid|unnamed: \d+)|.*[a-z]I[dD]")
_FLAG = re.compile(r"(?:(1)|0)(?:[.,]0+)?(?:e\+0+)?|(true|yes)|false|no", re.IGNORECASE)
_NUMBER = re.compile(r"[-+.,\s]*\d[-+\d.,\s/:TZ]*|-?[\d.]+[eE][-+]\d+")  # or a date
_WORD = r"[^\s?!,;\u3000-\u9fff\uff00-\uffef]{1,30}"
_HEADING = re.compile(rf"(?!.*\.$){_WORD}( {_WORD}){{0,2}}|[\u4e00-\u9fff]{{1,4}}\w?|")


def label_key(cell: str) -> str:
    """Return "1" or "0" for any spelling of those, and any other label in lower case."""
    flag = _FLAG.fullmatch(cell if cell.isascii() else unicodedata.normalize("NFKC", cell))
    return str(int(any(flag.groups()))) if flag else cell.casefold()


@dataclass
class Layout:
    table: Table
    names: list[str]  # empty strings if there is no header
    rows: list[Row]
    head: Row | None  # the row that messages point to

    @classmethod
    def of(cls, table: Table, options: Columns, given: list[str | None]) -> "Layout":
        """`given` holds the names of the columns that the user has chosen."""
        rows = table.rows
        if table.keys is not None or not rows:
            return cls(table, table.keys or [], rows, None)
        start, headed = _find_header(table, options, given)
        first = rows[start]
        if start:
            log.info(f"{table.name}: skipped the title above row {first.line}")
        if not headed:
            return cls(table, [""] * len(first.cells), rows[start:], first)
        return cls(table, first.cells, [r for r in rows[start:] if r.cells != first.cells], first)

    def cell(self, row: Row, column: int) -> str:
        return self.table.cell(row, column, len(self.names))

    def texts(self, column: int) -> list[str]:
        texts = [self.cell(row, column) for row in self.rows]
        if not any(texts):
            raise self.table.error(None, f"column {column + 1} holds no sentences")
        return texts

    def others(self, used: list[int]) -> list[tuple[str, list[str]]]:
        """Return the name and the cells of each column that is not in `used`."""
        columns = [
            (name or f"column_{c + 1}", [(row.cells[c:] or [""])[0] for row in self.rows])
            for c, name in enumerate(self.names)
            if c not in used
        ]
        return [(name, cells) for name, cells in columns if any(cells) or name in self.names]

    def choose(self, wanted: dict[str, str | None], positive: str | None = None) -> list[int]:
        """Settle a column for each role: by the user's choice, by its name, or by what it holds."""
        chosen = {role: self._given(role, name) for role, name in wanted.items() if name}
        if len(set(chosen.values())) < len(chosen):
            raise self._unclear("one column was named twice")

        def free() -> list[int]:
            return [c for c in range(len(self.names)) if c not in chosen.values()]

        for role in [role for role in wanted if role not in chosen]:
            named = [c for c in free() if NAMES[role].fullmatch(cell_key(self.names[c]))]
            if role == "label" and len(named) > 1:
                named = [c for c in named if self._kind(c, positive) == "flag"]
            if len(named) == 1:
                chosen[role] = named[0]
        index = any(self.names) and not self.names[0]  # as pandas and R write it
        content = [c for c in free() if not (_ID.fullmatch(self.names[c]) or (index and c == 0))]
        kinds = {c: self._kind(c, positive) for c in content}
        texts = [c for c, kind in kinds.items() if kind == "text"]
        lacking = [role for role in wanted if role != "label" and role not in chosen]
        if lacking and len(texts) != len(lacking):
            options = ", ".join(option(role) for role in wanted if role != "label")
            raise self._unclear(f"cannot tell the sentences' columns; choose with {options}")
        chosen.update(zip(lacking, texts, strict=False))
        if "label" in wanted and "label" not in chosen:
            # A column under a name that we do not know may be any flag, and a fraction may be
            # the real label. A lone column that is left gets its wrong values reported.
            flags = [c for c, kind in kinds.items() if kind == "flag"]
            flags = flags or [c for c in kinds if c in free()]
            if (
                len(flags) != 1
                or cell_key(self.names[flags[0]]).strip("0123456789")
                or ("fraction" in kinds.values() and kinds[flags[0]] == "flag")
            ):
                raise self._unclear("no single label column; choose it with --label")
            chosen["label"] = flags[0]
        return [chosen[role] for role in wanted]

    def announce(self, roles: list[str], columns: list[int]) -> None:
        shown = (repr(self.names[c][:40]) if self.names[c] else f"column {c + 1}" for c in columns)
        choices = ", ".join(f"{role} is {name}" for role, name in zip(roles, shown, strict=True))
        notes = ["no header"] * (not any(self.names))
        if self.table.encoding.lower() not in ("ascii", "utf-8", "utf-8-sig"):
            notes.append(f"read as {self.table.encoding}")
        log.info(f"{self.table.name}: {'; '.join([choices, *notes])}")

    def _given(self, role: str, name: str | int) -> int:
        name, keys = str(name), list(map(cell_key, self.names))
        if name.isdecimal() and 1 <= int(name) <= len(keys):
            return int(name) - 1
        if keys.count(cell_key(name)) != 1:
            raise self._unclear(f"no single column {name!r} for {option(role)}")
        return keys.index(cell_key(name))

    def _unclear(self, problem: str) -> InputError:
        found = self.names if any(self.names) else self.rows[0].cells
        return self.table.error(self.head, f"{problem}; found {show_cells(found)}")

    def _kind(self, column: int, positive: str | None) -> str:
        return _kind(
            [row.cells[column] for row in self.rows[:1000] if row.cells[column:]], positive
        )


def _kind(cells: list[str], positive: str | None) -> str:
    """Say what most of a column's filled cells are."""
    cells = [cell for cell in cells if cell and not isinstance(cell, NotText)]
    keys = [label_key(cell) for cell in cells]
    if not cells:
        return "empty"
    if 2 * sum(key in ("0", "1") for key in keys) > len(keys) or (
        positive is not None and label_key(str(positive)) in keys and len(set(keys)) <= 3
    ):
        return "flag"
    if 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > len(cells):
        return "fraction" if any(re.search(r"[.,]\d*[1-9]", cell) for cell in cells) else "number"
    return "text"


def _find_header(table: Table, options: Columns, given: list[str | None]) -> tuple[int, bool]:
    """Return the first row under any titles, and whether it is a header."""
    rows, positive = table.rows[:1000], options.positive
    keys = {cell_key(name) for name in map(str, filter(None, given)) if not name.isdecimal()}
    width = sorted(len(row.cells) for row in rows)[len(rows) // 2]
    usual = sorted(sum(map(bool, row.cells)) for row in rows)[len(rows) // 2]

    def roles(row: Row) -> set[str]:
        found = set(map(cell_key, row.cells)) - {cell_key(str(positive))}
        return found & keys | {role for role in NAMES if any(map(NAMES[role].fullmatch, found))}

    def is_title(row: Row) -> bool:
        return len(row.cells) < min(width, 2) or (usual > 2 and sum(map(bool, row.cells)) < 2)

    # Only names that leave no doubt may stand below a row that could be data.
    for index, row in enumerate(rows[: TITLE_ROWS * (options.header is not False)]):
        if sum(map(bool, row.cells)) > 2 and any(map(_FLAG.fullmatch, row.cells)):
            break
        if roles(row) >= {"text_a", "text_b"} or (len(keys) > 1 and roles(row) >= keys):
            return index, True
    first, *body = dropwhile(is_title, rows)
    start, body = rows.index(first), [row for row in body if row.cells != first.cells]
    if options.header is not None:
        return start, options.header
    numbered = first.cells[not first.cells[0] :]
    if numbered == [str(i) for i in range(len(numbered))] or roles(first) & keys:
        return start, True  # the former is what pandas calls columns without names
    # Numbers and labels show whether the first row is like the rest.
    typed = False
    for column, cell in enumerate(first.cells):
        below = [row.cells[column] for row in body if row.cells[column:]]
        if _kind([cell], positive) not in ("text", "empty") or (positive and cell in below[:100]):
            return start, False
        typed |= bool(cell or not column) and _kind(below, positive) not in ("text", "empty")
    headings = [bool(_HEADING.fullmatch(cell)) for cell in first.cells]
    if (typed and 2 * sum(headings) > len(headings)) or (all(headings) and roles(first)):
        return start, True
    doubtful = typed or all(headings) or (not all(first.cells) and usual <= 2)
    if doubtful and table.from_file:
        shown = show_cells(first.cells)
        raise table.error(first, f"is {shown} a header? Say so with --header or --no-header")
    return start, False
