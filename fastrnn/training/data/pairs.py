"""Find the sentence pairs and their labels in a table."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import dropwhile
from os import PathLike
from pathlib import Path

from fastrnn.errors import InputError
from fastrnn.training.data.table import (
    TITLE_ROWS,
    Row,
    cell_key,
    read_rows,
    require_width,
    show_cells,
)
from fastrnn.training.settings import Columns, option

_TEXT = r"(text|sentence|sent|question|query|string|s|q)"
_NAMES = (
    re.compile(rf"{_TEXT}(1|a|left)|1string|first|premise"),
    re.compile(rf"{_TEXT}(2|b|right)|2string|second|hypothesis"),
    re.compile(r"(gold)?labels?|(is)?(duplicate|paraphrase|same|similar|match)|quality|target"),
)
_LABEL = re.compile(r"(?:(1)|0)(?:[.,]0+)?(?:e\+0+)?|(true|yes)|false|no", re.IGNORECASE)
_NUMBER = re.compile(r"[-+\d.,\s]*")
_HEADING = re.compile(r"([\w#-]{1,24}( [\w#-]{1,12})?)?")


@dataclass(frozen=True)
class Pairs:
    """Sentence pairs. A label is 1 where the two mean the same and 0 where they do not."""

    text_a: list[str]
    text_b: list[str]
    labels: list[int] | None = None

    def __post_init__(self) -> None:
        if len(self.text_b) != len(self) or self.labels and len(self.labels) != len(self):
            raise InputError("text_a, text_b and labels must be equally long")
        if not all(isinstance(text, str) for text in (*self.text_a, *self.text_b)):
            raise InputError("every sentence must be a string")
        if not set(self.labels or ()) <= {0, 1}:
            raise InputError("labels must be 0 or 1")

    def __len__(self) -> int:
        return len(self.text_a)

    def take(self, indices: Iterable[int]) -> "Pairs":
        """Return the pairs at these positions."""
        chosen = list(indices)
        return Pairs(
            [self.text_a[i] for i in chosen],
            [self.text_b[i] for i in chosen],
            None if self.labels is None else [self.labels[i] for i in chosen],
        )

    def digest(self) -> str:
        """Return a hash of the sentences and labels, in their order."""
        content = json.dumps([self.text_a, self.text_b, self.labels])
        return hashlib.sha256(content.encode()).hexdigest()


Source = Pairs | str | PathLike[str]


def labelled_pairs(source: Source, columns: Columns | None = None) -> Pairs:
    """Read `source` if it is a file, and insist on labels."""
    pairs = source if isinstance(source, Pairs) else read_pairs(source, columns)
    if not pairs.labels:
        raise InputError("expected at least one pair, and a label for each")
    return pairs


def read_pairs(
    path: str | PathLike[str], columns: Columns | None = None, *, labelled: bool = True
) -> Pairs:
    """Read a TSV, CSV or JSON Lines file, gzipped or not. `labelled=False` ignores any labels."""
    path = Path(path)
    wanted = list(columns or Columns())[: 3 if labelled else 2]
    header, rows = _split_header(read_rows(path), wanted)
    if not rows:
        raise InputError(f"{path}: no sentence pairs")
    chosen = _choose_columns(path, header, rows, wanted)
    width = len((header or rows[0]).cells)
    labels = []
    for row in rows:
        require_width(path, row, max(chosen) + 1, width)
        if labelled:
            label = _LABEL.fullmatch(value := row.cells[chosen[2]])
            if not label:
                raise InputError(f"{path}, row {row.line}: the label {value[:60]!r} is not 0 or 1")
            labels.append(int(any(label.groups())))
    text_a, text_b = ([row.cells[column] for row in rows] for column in chosen[:2])
    for column, texts in zip(chosen, (text_a, text_b), strict=False):
        if not any(texts):
            raise InputError(f"{path}: column {column + 1} holds no sentences")
    return Pairs(text_a, text_b, labels if labelled else None)


def _split_header(rows: list[Row], wanted: list[str | None]) -> tuple[Row | None, list[Row]]:
    """Return the header, if any, and the data under it. Titles above it are dropped."""
    given = {cell_key(name) for name in wanted if name and not name.isdecimal()}
    for index, row in enumerate(rows[:TITLE_ROWS]):
        if any(map(_LABEL.fullmatch, row.cells)) and row.line and sum(map(bool, row.cells)) > 2:
            break
        known = sum(
            key in given or any(name.fullmatch(key) for name in _NAMES)
            for key in map(cell_key, row.cells)
        )
        filled = [cell for cell in row.cells if cell]
        # Unknown names are short, are not numbers, and stand above a row with a label.
        plausible = (
            len(filled) > 2
            and all(_HEADING.fullmatch(cell) and not _NUMBER.fullmatch(cell) for cell in filled)
            and any(_LABEL.fullmatch(cell) for r in rows[index + 1 : index + 2] for cell in r.cells)
        )
        if row.line == 0 or known > 1 or (known and len(filled) > 2) or plausible:
            return row, [later for later in rows[index + 1 :] if later.cells != row.cells]
    if len(wanted) == 3:  # a labelled pair fills at least two cells, so a lone one is a title
        rows = list(dropwhile(lambda row: sum(map(bool, row.cells)) < 2, rows)) or rows
    return None, rows


def _choose_columns(
    path: Path, header: Row | None, rows: list[Row], wanted: list[str | None]
) -> list[int]:
    """Settle each column by the user's choice, else by its name, else by what it holds."""
    first = header or rows[0]
    names = [cell_key(cell) for cell in header.cells] if header else []
    width = len(first.cells)

    def missing(problem: str) -> InputError:
        return InputError(
            f"{path}, row {first.line or 1}: {problem}; found {show_cells(first.cells)}"
        )

    chosen: dict[int, int] = {}
    for role, name in enumerate(wanted):
        if name is None:
            continue
        if name.isdecimal() and 1 <= int(name) <= width:
            chosen[role] = int(name) - 1
        elif names.count(cell_key(name)) == 1:
            chosen[role] = names.index(cell_key(name))
        else:
            raise missing(f"no single column {name!r} for {option(Columns._fields[role])}")
    if len(set(chosen.values())) < len(chosen):
        raise missing("one column was named twice")

    def free() -> list[int]:
        return [column for column in range(width) if column not in chosen.values()]

    def mostly(column: int, pattern: re.Pattern[str]) -> bool:
        cells = [row.cells[column] for row in rows[:1000] if column < len(row.cells)]
        return 2 * sum(bool(pattern.fullmatch(cell)) for cell in cells) > len(cells)

    for role in range(len(wanted)):
        named = [column for column in free() if names and _NAMES[role].fullmatch(names[column])]
        if role not in chosen and len(named) == 1:
            chosen[role] = named[0]

    content = [c for c in free() if not (names and re.fullmatch(r"q?idx?\d?|index", names[c]))]
    flags = [column for column in content if mostly(column, _LABEL)]
    texts = [column for column in content if column not in flags and not mostly(column, _NUMBER)]
    open_roles = [role for role in (0, 1) if role not in chosen]
    if open_roles and len(texts) != len(open_roles):
        raise missing("cannot tell the two sentence columns; choose them with --text-a, --text-b")
    chosen.update(zip(open_roles, texts, strict=False))
    if len(wanted) == 3 and 2 not in chosen:
        # A lone column that is left over gets its wrong values reported one by one.
        flags = flags or [column for column in free() if column in content]
        if len(flags) != 1:
            raise missing("no single label column; choose it with --label")
        chosen[2] = flags[0]
    return [chosen[role] for role in range(len(wanted))]
