"""What the commands for sentence pairs print in common."""

import logging
from typing import Any

import typer

from fastrnn import training


def set_up_messages() -> None:
    """Show our notes on standard error, in place of transformers' loading reports."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    log = logging.getLogger(training.__name__)
    log.setLevel(logging.INFO)
    log.handlers = [_Notes()]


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
