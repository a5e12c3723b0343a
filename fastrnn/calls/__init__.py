"""The contract with every back end: each op's arguments, checked, and the shapes of its results.

For an op named `name`, a kernel is

    name_forward(call, outputs)
    name_backward(call, saved, d_outputs, d_inputs)

and fills every element of the contiguous tensors in `outputs` and `d_inputs`. A None among them is
not wanted, and a None in `d_outputs` is zero. `d_inputs` lines up with the op's arguments. The last
of `outputs` is `saved`, whose layout all GPU kernels share and whose padding may stay unset. The
call's tensors and `d_outputs` may have any strides, and are never written to. No size is zero.
"""

# ruff: noqa: F401
from fastrnn.calls.base import HALF, Call, Problem, Tensors
from fastrnn.calls.manhattan import AllPairs, Manhattan
from fastrnn.calls.pooling import Pooling
from fastrnn.calls.recurrence import Recurrence
from fastrnn.calls.stack import Stack, Weights
