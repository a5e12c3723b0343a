"""One class for each op: its arguments, checked, and the shapes of its results.

These are the contract with the back ends. For an op named `name`, a back end has

    name_forward(call, outputs)
    name_backward(call, saved, d_outputs, d_inputs)

and fills every element of the contiguous tensors in `outputs` and `d_inputs`. A None among them is
not wanted, and a None in `d_outputs` is zero. `d_inputs` lines up with the op's arguments. The last
of `outputs` is `saved`, whose layout all GPU designs share and whose padding may stay unset. The
call's tensors and `d_outputs` may have any strides, and are never written to. No size is zero.
"""

from fastrnn.calls.base import Call, Tensors
from fastrnn.calls.manhattan import Manhattan
from fastrnn.calls.pooling import Pooling
from fastrnn.calls.recurrence import Recurrence, Weights

__all__ = ["Call", "Manhattan", "Pooling", "Recurrence", "Tensors", "Weights"]
