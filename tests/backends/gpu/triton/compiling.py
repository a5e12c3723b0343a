"""Compiles what the Triton kernels would launch, for a card that need not be there.

Run as a module, outside the interpreter, with an architecture and the names of shapes. It prints a
line of JSON for each kernel.
"""

import json
import re
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastrnn import cell, cells
from fastrnn.backends.gpu.triton import KERNELS, launch
from fastrnn.calls import AllPairs, Manhattan, Pooling, Recurrence
from tests.support import kernels, sass
from tests.support.card import CARDS
from tests.support.kernels import PairCase, RecurrenceCase

OPTIONS = dict(layer_norm=True, resets=True, input_mask=True, zoneout="mask", form="lengths")


def layer(hidden, batch, dtype=torch.float16, **options):
    return RecurrenceCase(steps=2, batch=batch, hidden=hidden, directions=2, **options), dtype


@cell(gates=1, recurrent_gates=0, states=3, vectors=1)
def every_operator(x, r, state, v):
    a = x[0].erf().floor() + x[0].abs().sqrt().log().exp() / state[1].maximum(v[0]).minimum(x[0])
    return torch.where((a == 0) | (a < -torch.inf), 0.5, -a), torch.ones_like(a), v[0] * 1e60


SHAPES = {
    "bsla": layer(768, 128, state=False),
    "bsla-float32": layer(768, 128, torch.float32, form="packed"),
    "sla": layer(300, 128, torch.bfloat16, form="packed"),
    "dprnn": layer(128, 82),
    "denoise": layer(256, 8, cell="gru"),
    "bike": layer(64, 64, torch.float32, cell="gru"),
    "lstm-options": layer(40, 8, proj=24, cell_states=True, **OPTIONS),
    "cho-options": layer(24, 8, torch.bfloat16, cell="cho_gru", **OPTIONS),
    "relu": layer(20, 8, cell="rnn_relu", bias=False),
    "slstm": layer(64, 16, cell=cells.slstm.program(), form="lengths"),
    "peephole": layer(256, 32, torch.float32, cell=cells.peephole_lstm.program()),
    "indrnn": layer(256, 32, torch.bfloat16, cell=cells.indrnn.program(), form="packed"),
    "every-operator": layer(20, 8, cell=every_operator.program(), **OPTIONS),
    "pooling": (PairCase(dim=1536, units=200), torch.float16),
    "all_pairs": (PairCase(dim=768), torch.float32),
    "manhattan": (PairCase(dim=1536), torch.bfloat16),
}


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        text = sass.cuobjdump("--dump-resource-usage", file.name)
        (code,) = sass.kernels(
            file.name, re.search(r"\.target (\w+)", compiled.asm["ptx"])[1]
        ).values()
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", text).groups()
    loops = sass.loops(code)
    return dict(
        registers=int(registers),
        stack=int(stack),
        shared=compiled.metadata.shared,
        instructions=len(loops[0]) if loops else 0,
        divisions=sass.count(loops[0], sass.DIVISION) if loops else 0,
        exposed=sum(map(sass.exposed_waits, sass.innermost(loops))),
        wgmma=sass.count(code, "HGMMA"),
    )


def launches(shape, kernel_name):
    """Make the launches of a kernel's two passes, on CPU tensors."""
    case, dtype = SHAPES[shape]
    kind = {"pooling": Pooling, "manhattan": Manhattan, "all_pairs": AllPairs}.get(
        shape, Recurrence
    )
    args = getattr(kernels, f"{kind.name}_arguments")(case)
    floats = [torch.is_tensor(a) and a.is_floating_point() for a in args]
    args = [a.to(dtype) if is_float else a for a, is_float in zip(args, floats, strict=True)]
    call = kind.of(*args)
    (kernel,) = (d for d in KERNELS if (d.op, d.name) == (kind.name, kernel_name))
    *outputs, saved = call.allocate(True)
    kernel.forward(call, [*outputs, saved])
    grads = [a.clone() if f and a.dim() != 2 else None for a, f in zip(args, floats, strict=True)]
    kernel.backward(call, saved, outputs, grads)


def main(architecture, *jobs):
    target = GPUTarget("cuda", int(architecture), 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    card, compiled = CARDS[target.arch], {}

    def compile_only(kernel, programs, index, *args, **options):
        result = kernel.warmup(*args, grid=(programs,), enable_fp_fusion=True, **options)
        compiled[result.hash] = result

    launch.target, launch.launch = lambda device: card, compile_only
    torch.backends.cudnn.allow_tf32 = True
    for job in jobs:
        compiled.clear()
        launches(*job.split(":"))
        for kernel in compiled.values():
            facts = dict(job=job, kernel=kernel.name, limit=card.shared_bytes)
            print(json.dumps(facts | resources(kernel)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
