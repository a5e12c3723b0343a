"""The operators under torch.ops.fastrnn, with their fake kernels and autograd."""

from fastrnn.calls import AllPairs, Manhattan, Pooling, Recurrence
from fastrnn.ops import flops
from fastrnn.ops.operators import Operator

recurrence = Operator(Recurrence)
pooling = Operator(Pooling)
manhattan = Operator(Manhattan)
all_pairs = Operator(AllPairs)
flops.register()
