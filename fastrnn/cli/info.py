"""`fastrnn info`."""

import platform
from importlib import metadata

import torch

from fastrnn.backends import native
from fastrnn.backends.gpu import catalog


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def info() -> None:
    """Show versions, the hardware, and which back ends were built and load."""
    facts = {name: _version(name) for name in ("fastrnn", "torch", "triton")}
    facts["python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    try:
        cpu = native.load("cpu")
        available = ", ".join(cpu.instruction_sets)
        facts["instruction set"] = f"{cpu.instruction_set()} (available: {available})"
        backends = {"cpu": f"built, loads; {torch.get_num_threads()} threads"}
    except ImportError as error:
        backends = {"cpu": str(error)}
    cards = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    facts["GPU"] = ", ".join(cards) or "none"
    for name in catalog.BACKENDS:
        kernels = catalog.load(name)
        if isinstance(kernels, str):
            backends[name] = f"not available: {kernels}"
        else:
            scans = ", ".join(kernel.name for kernel in kernels if kernel.op == "recurrence")
            backends[name] = f"loads, with the kernels {scans}"
    facts |= {f"{name} back end": state for name, state in backends.items()}
    for name, value in facts.items():
        print(f"{name:<16} {value}")
