"""Find the sentence pairs and their labels in a table."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fastrnn.errors import InputError
from fastrnn.training.data.layout import Layout, label_key
from fastrnn.training.data.table import TableSource, read_table, show_cells
from fastrnn.training.settings import Columns


def as_list(values: Any) -> list[Any]:
    if isinstance(values, str):
        raise InputError(f"expected a list, not the single string {values[:40]!r}")
    if isinstance(values, Mapping) or getattr(values, "ndim", 1) != 1:
        raise InputError(
            f"expected a list or a single column, not a {type(values).__name__} of them"
        )
    return values.tolist() if hasattr(values, "tolist") else list(values)


@dataclass(frozen=True)
class Pairs:
    """Sentence pairs. A label is 1 where the two mean the same and 0 where they do not.

    Each argument may be any sequence, such as an array or a column of a DataFrame.
    """

    text_a: list[str]
    text_b: list[str]
    labels: list[int] | None = None

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            vars(self)[name] = values if values is None else as_list(values)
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


Source = Pairs | TableSource


def labelled_pairs(source: Source, columns: Columns | None = None) -> Pairs:
    """Read `source` if it is a table, and insist on labels."""
    pairs = source if isinstance(source, Pairs) else read_pairs(source, columns)
    if not pairs.labels:
        raise InputError("expected at least one pair, and a label for each")
    return pairs


def read_pairs(
    path: TableSource, columns: Columns | None = None, *, labelled: bool = True
) -> Pairs:
    """Read a TSV, CSV, JSON, Parquet or Excel file, a DataFrame, or an array of rows.

    `labelled=False` ignores any labels.
    """
    return find_pairs(path, columns or Columns(), labelled)[0]


def find_pairs(
    source: TableSource, options: Columns, labelled: bool
) -> tuple[Pairs, Layout, list[int]]:
    """Return the pairs, and where they were found."""
    wanted = {role: getattr(options, role) for role in Columns._fields[: 2 + labelled]}
    layout = Layout.of(read_table(source, options), options, list(wanted.values()))
    if not layout.rows:
        raise layout.table.error(None, "no sentence pairs")
    chosen = layout.choose(wanted, options.positive)
    labels = _labels(layout, chosen[2], options.positive) if labelled else None
    pairs = Pairs(layout.texts(chosen[0]), layout.texts(chosen[1]), labels)
    layout.announce(list(wanted), chosen)
    return pairs, layout, chosen


def _labels(layout: Layout, column: int, positive: str | None) -> list[int]:
    keys = [label_key(layout.cell(row, column)) for row in layout.rows]
    values = list(dict.fromkeys(filter(None, keys)))
    if positive is None:
        same, allowed = "1", ["1", "0"]
        problem = "is not 0 or 1; if the labels are words, name the one for a match with --positive"
    else:
        same = label_key(str(positive).strip())
        if same not in values:
            found = f"no label is {positive!r}, the value of --positive; found {show_cells(values)}"
            raise layout.table.error(None, found)
        allowed = [same, *sorted({*values} - {same}, key=lambda v: (-keys[:1000].count(v), v))[:1]]
        problem = f"is not one of the two, {show_cells(allowed)}"
    for row, key in zip(layout.rows, keys, strict=True):
        if key not in allowed:
            raise layout.table.error(row, f"the label {row.cells[column][:60]!r} {problem}")
    return [int(key == same) for key in keys]
