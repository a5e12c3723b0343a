"""The CUDA kernels. Importing this raises ImportError if they were not built."""

from functools import partial

from fastrnn.backends.gpu import pooling as around_pooling
from fastrnn.backends.gpu import recurrence as around_scan
from fastrnn.backends.gpu.catalog import Kernel
from fastrnn.backends.gpu.cuda import device, pair_ops, recurrence
from fastrnn.backends.gpu.cuda.plan import Algorithm


def _scan(algorithm: Algorithm) -> Kernel:
    forward, backward = (partial(recurrence.launch, algorithm, way) for way in (False, True))
    phased = algorithm == Algorithm.PHASED
    return Kernel(
        "cuda",
        algorithm.name.lower(),
        "recurrence",
        partial(recurrence.binaries, algorithm),
        partial(around_scan.forward, forward, prepares=True),
        partial(around_scan.backward, backward, prepares=True, sums_biases=not phased),
        tier=phased,
    )


KERNELS = [
    _scan(Algorithm.STEP)._replace(
        name="direct", binaries=recurrence.direct_binaries, forward=recurrence.direct_forward
    ),
    *map(_scan, Algorithm),
    Kernel(
        "cuda",
        "pooling",
        "pooling",
        device.one_binary,
        partial(around_pooling.forward, partial(pair_ops.pooling, "pooling_forward")),
        partial(around_pooling.backward, partial(pair_ops.pooling, "pooling_backward")),
    ),
    Kernel(
        "cuda",
        "manhattan",
        "manhattan",
        device.one_binary,
        pair_ops.head_forward,
        pair_ops.head_backward,
    ),
]
