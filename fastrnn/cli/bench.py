"""`fastrnn bench`."""

from enum import Enum
from typing import Annotated

import torch
from typer import Option

from fastrnn._bench import layers
from fastrnn._bench.timing import duration
from fastrnn.cli.options import Freeze, dtype_of
from fastrnn.errors import InputError


class Cell(str, Enum):
    lstm = "lstm"
    gru = "gru"
    rnn = "rnn"


class Dtype(str, Enum):
    float32 = "float32"
    float64 = "float64"
    float16 = "float16"
    bfloat16 = "bfloat16"


def bench(
    cell: Annotated[Cell, Option(case_sensitive=False)] = Cell.lstm,
    input_size: Annotated[int, Option("--input", min=1, help="Input features.")] = 128,
    hidden: Annotated[int, Option(min=1, help="Hidden units.")] = 128,
    num_layers: Annotated[int, Option("--layers", min=1)] = 1,
    bidirectional: bool = False,
    batch: Annotated[int, Option(min=1)] = 32,
    steps: Annotated[int, Option(min=1)] = 50,
    shortest: Annotated[
        int | None, Option(min=1, help="Make the batch ragged, from this length up to --steps.")
    ] = None,
    train: Annotated[bool, Option("--train/--infer", help="With backward, or without.")] = True,
    device: Annotated[str | None, Option(show_default="cuda if there is one")] = None,
    dtype: Dtype = Dtype.float32,
    freeze: Freeze = None,
    seconds: Annotated[float, Option(min=0, help="How long to time for.")] = 3.0,
) -> None:
    """Time one layer shape beside torch.nn."""
    if shortest is not None and shortest > steps:
        raise InputError(f"--shortest {shortest} is more than --steps {steps}")
    if freeze:
        if device not in (None, "cpu") or dtype != Dtype.float32:
            raise InputError("--freeze times inference on the CPU, on float32 input")
        device, train = "cpu", False
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device != "cpu" and not (device.startswith("cuda") and torch.cuda.is_available()):
        raise InputError(
            f"--device {device} is not available; use cpu, or cuda where there is a GPU"
        )
    shape = input_size, hidden, num_layers, 1 + bidirectional, batch, steps, shortest
    work = layers.Workload(cell.value.upper(), *shape, train)
    result = layers.measure(
        work, device, getattr(torch, dtype.value), seconds=seconds, frozen=dtype_of(freeze)
    )
    for name, time in result.seconds.items():
        print(f"{name:<18} {duration(time):>9} {work.flops / time / 1e9:8.1f} GFLOP/s")
    print(f"{result.ratio:.2f}x torch.nn's speed on {device}; served by: {result.served_by}")
