"""A back end for CPU tensors whose designs are wrong, crash or hang on purpose."""

import ctypes
import time

from fastrnn.backends.gpu import fallback
from fastrnn.backends.gpu.design import Design


def design(name, before=lambda: None, spoil=lambda d_inputs: None):
    def forward(call, outputs):
        before()
        fallback.forward(call, outputs)

    def backward(call, saved, d_outputs, d_inputs):
        before()
        fallback.backward(call, saved, d_outputs, d_inputs)
        spoil(d_inputs)

    return Design("triton", name, "recurrence", lambda call: None, forward, backward)


def fail():
    raise RuntimeError("too many resources requested for launch")


DESIGNS = [
    design("wrong", spoil=lambda d_inputs: d_inputs[13][-1].mul_(0.9)),
    design("crashing", lambda: ctypes.string_at(0)),
    design("hanging", lambda: time.sleep(1000)),
    design("raising", fail),
    design("slow", lambda: time.sleep(0.2)),
    design("right"),
]
