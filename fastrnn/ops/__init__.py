"""The operators under torch.ops.fastrnn, with their fake kernels and autograd."""

from fastrnn.calls import Manhattan, Pooling, Recurrence
from fastrnn.ops import flops
from fastrnn.ops.operators import Operator

recurrence = Operator(Recurrence)
pooling = Operator(Pooling)
manhattan = Operator(Manhattan)
flops.register()
