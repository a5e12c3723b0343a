"""The back ends that can run here, as pytest parameters."""

import importlib.util
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch

import fastrnn
from fastrnn.backends import native
from fastrnn.ops import log


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def interpreted(self):
        return self == ("triton", "cpu")

    @property
    def dtypes(self):
        """What its operators take."""
        if self.backend == "cpu":
            return [torch.float32, torch.float64, torch.bfloat16]
        return [torch.float32, torch.float16, torch.bfloat16]

    @contextmanager
    def serves(self):
        """Force this back end, and assert that it ran and that nothing else did."""
        with fastrnn.backend(self.backend), log.record() as choices:
            yield choices
        assert {choice.backend for choice in choices} == {self.backend}


CPU = Target("cpu", "cpu")
TARGETS = [CPU]
if importlib.util.find_spec("triton"):
    TARGETS.append(Target("triton", "cuda" if torch.cuda.is_available() else "cpu"))
if torch.cuda.is_available() and importlib.util.find_spec("fastrnn._cuda"):
    TARGETS.append(Target("cuda", "cuda"))

each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.backend)
each_gpu_target_and_dtype = pytest.mark.parametrize(
    ("target", "dtype"),
    [pytest.param(t, d, id=f"{t.backend}-{d}") for t in TARGETS[1:] for d in t.dtypes],
)
each_instruction_set_and_dtype = pytest.mark.parametrize(
    ("instruction_set", "dtype"),
    [(name, dtype) for name in native.load("cpu").instruction_sets for dtype in CPU.dtypes],
    ids=str,
    indirect=["instruction_set"],
)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
