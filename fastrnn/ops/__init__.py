"""The operators under torch.ops.fastrnn, with their fake kernels and autograd."""

from fastrnn.backends import reference
from fastrnn.backends.calls import Manhattan, Pooling, Recurrence
from fastrnn.ops.fused import FusedOp

recurrence = FusedOp(Recurrence, reference.recurrence)
pooling = FusedOp(Pooling, reference.pooling)
manhattan = FusedOp(Manhattan, reference.manhattan)
