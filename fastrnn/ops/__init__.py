"""The operators under torch.ops.fastrnn, with their fake kernels and autograd."""

from fastrnn.calls import Manhattan, Pooling, Recurrence
from fastrnn.ops.fused import FusedOp

recurrence = FusedOp(Recurrence)
pooling = FusedOp(Pooling)
manhattan = FusedOp(Manhattan)
