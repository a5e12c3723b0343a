"""What the commands for sentence pairs print in common."""

import csv
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

import typer

from fastrnn import training

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_FORMULA = re.compile(r"\s*([=@]|[-+](?![\d.,]*([eE][-+]?\d+)?$))")


def set_up_messages() -> None:
    """Show our notes on standard error, in place of transformers' loading reports."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    log = logging.getLogger(training.__name__)
    log.setLevel(logging.INFO)
    log.handlers = [_Notes()] if os.environ.get("RANK", "0") == "0" else []


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(record.getMessage(), err=True)


def print_scores(result: dict[str, Any]) -> None:
    names = list(result["at_half"])
    typer.echo(f"{result['pairs']:,} pairs")
    typer.echo(f"{'threshold':<18}" + "".join(f"{name:>11}" for name in names))
    rows = {f"{result['threshold']:.4f} (from dev)": result, "0.5": result["at_half"]}
    for title, scores in rows.items():
        typer.echo(f"{title:<18}" + "".join(f"{scores[name]:>11.2%}" for name in names))
    if "average_precision" in result:
        typer.echo(f"average precision {result['average_precision']:.2%}")


def print_records(names: list[str], rows: Iterable[Iterable[Any]], as_json: bool) -> None:
    """Print CSV or JSON Lines. A name that comes again gets a suffix."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    header: list[str] = []
    for name in names:
        while name in header:
            name += "_input"
        header.append(name)
    if as_json:
        for row in rows:
            record = {name: getattr(v, "value", v) for name, v in zip(header, row, strict=True)}
            print(json.dumps(record, ensure_ascii=False, default=_plain))
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(as_cell, header))
        writer.writerows(map(as_cell, row) for row in rows)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_cell(value: str | float | list[tuple[str, float]]) -> str:
    """Format a value so that neither a terminal nor a spreadsheet acts on a user's text."""
    if isinstance(value, int | float):
        return f"{value:.6g}" if isinstance(value, float) else str(int(value))
    if isinstance(value, list):
        value = "  ".join(f"{token} {weight:.3f}" for token, weight in value)
    text = _CONTROL.sub(" ", value)
    return f"'{text}" if _FORMULA.match(text) else text
