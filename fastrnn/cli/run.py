"""`fastrnn run`."""

import os
import sys
from typing import Annotated

import typer

from fastrnn import _startup
from fastrnn.nn.tally import MAIN_PROCESS

SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def run(
    program: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="As for python, so also -m MODULE."),
    ],
) -> None:
    """Run an unchanged Python program with fastrnn serving all its recurrent layers."""
    path = os.pathsep.join(filter(None, [*_startup.__path__, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, MAIN_PROCESS: str(os.getpid())}
    os.execve(sys.executable, [sys.executable, *program], environment)
