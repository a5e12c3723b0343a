"""The CUDA kernels. Importing this raises ImportError if they were not built."""

from functools import partial

from fastrnn.backends.gpu import pooling as around_pooling
from fastrnn.backends.gpu import recurrence as around_scan
from fastrnn.backends.gpu.cuda import manhattan, pooling, recurrence
from fastrnn.backends.gpu.cuda.device import refuses_device
from fastrnn.backends.gpu.cuda.plan import Kind
from fastrnn.backends.gpu.design import Design

DESIGNS = [
    *(
        Design(
            "cuda",
            kind.name.lower(),
            "recurrence",
            partial(recurrence.refuses, kind),
            partial(around_scan.forward, partial(recurrence.forward, kind)),
            partial(around_scan.backward, partial(recurrence.backward, kind)),
            batches=(3, 64, 256),  # the plan, and with it the kernel, changes with the batch
        )
        for kind in Kind
    ),
    Design(
        "cuda",
        "pooling",
        "pooling",
        refuses_device,
        partial(around_pooling.forward, pooling.forward),
        partial(around_pooling.backward, pooling.backward),
    ),
    Design("cuda", "manhattan", "manhattan", refuses_device, manhattan.forward, manhattan.backward),
]
