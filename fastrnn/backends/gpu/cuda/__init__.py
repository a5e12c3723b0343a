"""The CUDA kernels. Importing this raises ImportError if they were not built."""

from functools import partial

from fastrnn.backends.gpu import pooling as around_pooling
from fastrnn.backends.gpu import recurrence as around_scan
from fastrnn.backends.gpu.catalog import Kernel
from fastrnn.backends.gpu.cuda import device, pair_ops, recurrence
from fastrnn.backends.gpu.cuda.plan import Algorithm

KERNELS = [
    *(
        Kernel(
            "cuda",
            algorithm.name.lower(),
            "recurrence",
            partial(recurrence.binaries, algorithm),
            partial(around_scan.forward, partial(recurrence.launch, algorithm, False)),
            partial(around_scan.backward, partial(recurrence.launch, algorithm, True)),
            tier=algorithm == Algorithm.PHASED,
        )
        for algorithm in Algorithm
    ),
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
