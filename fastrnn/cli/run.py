"""`fastrnn run`."""

import os
import runpy
import sys
from collections import Counter
from typing import Annotated

import typer

import fastrnn
from fastrnn.errors import InputError
from fastrnn.ops import log

# Everything after the program's name is the program's own.
SETTINGS = {"allow_interspersed_args": False}
_MOST_REASONS = 20


class _Tally(Counter[tuple[str, str]]):
    """A record of calls that does not grow with their number."""

    def append(self, choice: log.Choice) -> None:
        if choice.op.endswith("_forward"):
            reason = "" if choice.backend in ("cpu", "cuda", "triton") else choice.reason
            known = (choice.backend, reason) in self or len(self) < _MOST_REASONS
            self[choice.backend, reason if known else reason and "other reasons"] += 1

    def summary(self) -> str:
        lines = []
        for (backend, reason), count in self.most_common():
            calls = f"{count:,} call{'s' * (count != 1)}"
            served = f"served {calls} on its {backend} kernels"
            lines.append(f"declined {calls}, because {reason}" if reason else served)
        return "\n".join(f"fastrnn {line}" for line in lines or ["saw no recurrent layer run"])


def run(
    program: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="A Python file, or a module.")
    ],
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
) -> None:
    """Run an unchanged Python program with fastrnn serving all its recurrent layers."""
    name = program[0]
    if not module and not os.path.exists(name):
        raise InputError(f"there is no file {name}")
    sys.argv, tally, process = list(program), _Tally(), os.getpid()
    sys.path[0] = os.getcwd() if module else os.path.dirname(os.path.realpath(name))
    log.open_records.append(tally)  # type: ignore[arg-type]
    fastrnn.enable()  # for good, since the program's threads may outlive its last line
    try:
        if module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    finally:
        if os.getpid() == process:
            print(tally.summary(), file=sys.stderr)
