"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

log = logging.getLogger(__name__)

_SECONDS_PER_LINE = 30


@contextmanager
def progress_bar(title: str, total: int, shown: bool) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that takes the amount done so far and a remark."""
    console = Console(stderr=True)
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        "{task.fields[remark]}",
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=600,
        disable=not (shown and console.is_terminal),
    )
    task = bar.add_task(title, total=total, remark="")
    last_line = time.monotonic()

    def advance(done: int, remark: str) -> None:
        nonlocal last_line
        bar.update(task, completed=done, remark=remark)
        if shown and bar.disable and time.monotonic() - last_line > _SECONDS_PER_LINE:
            last_line = time.monotonic()
            log.info(f"{title}: {done:,}/{total:,} {remark}".rstrip())

    with bar:
        yield advance
