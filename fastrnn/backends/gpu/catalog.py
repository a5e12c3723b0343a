"""Which back ends load here, and the designs that they offer."""

import functools
import importlib

from fastrnn.backends.gpu.design import Design

MODULES = {"cuda": "fastrnn.backends.gpu.cuda", "triton": "fastrnn.backends.gpu.triton"}


@functools.cache
def load(module: str) -> list[Design] | str:
    """Return a back end's designs, or why it does not load."""
    try:
        return list(importlib.import_module(module).DESIGNS)
    except Exception as error:  # one broken back end must leave the other usable
        return str(error) if isinstance(error, ImportError) else repr(error)


def status() -> dict[str, str]:
    """Say for "cuda" and "triton" whether it loads, or why not."""
    report = {}
    for backend, module in MODULES.items():
        designs = load(module)
        if isinstance(designs, str):
            report[backend] = f"not available: {designs}"
        else:
            names = [design.name for design in designs if design.op == "recurrence"]
            report[backend] = f"loads, with the designs {', '.join(names)}"
    return report
