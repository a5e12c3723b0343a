"""Whether torch's own layer, on cuDNN, is faster than ours for a class of shapes."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fastrnn.backends import log
from fastrnn.backends.gpu import catalog, memory, timing
from fastrnn.backends.gpu.kinds import rounded
from fastrnn.backends.gpu.tensors import matmul_tf32, rnn_tf32

# No lock: timing waits for autograd's thread, which may itself come here under checkpointing.
# Threads that race each take the first answer.
_answers: dict[object, str | None] = {}


def prefers_torch(
    key: tuple[object, ...],
    x: Tensor,
    trainable: list[Tensor],
    ours: Callable[[], Tensor],
    theirs: Callable[[], Tensor],
) -> str | None:
    """Return why torch's layer should serve the call, or None if ours should.

    The callables run the whole stack. `trainable` are the leaves for timing the backward pass.
    """
    if not timing.allowed(x.device):
        loaded = (not isinstance(catalog.load(module), str) for module in catalog.MODULES.values())
        return None if any(loaded) else "neither GPU back end loads"
    switches = rnn_tf32(), matmul_tf32(), torch._C._get_cudnn_enabled()
    entry = "rival", key, tuple(map(rounded, x.shape[:-1])), bool(trainable), switches
    with contextlib.suppress(KeyError):
        return _answers[x.device, entry]
    times = memory.recall(x.device, entry)
    if not isinstance(times, dict):
        work: dict[str, Callable[[], object]] = {
            "fastrnn": partial(_step, ours, trainable),
            "torch": partial(_step, theirs, trainable),
        }
        with _unnoticed(x.device):
            work["fastrnn"]()
            try:
                work["torch"]()
            except RuntimeError:  # out of memory, or a call that cuDNN does not take
                return _answers.setdefault((x.device, entry), None)
            times = timing.race(work, x.device)
        memory.remember(x.device, entry, times)
    reason = f"it was the fastest for this class of shapes ({timing.describe(times)})"
    faster = times["torch"] < times["fastrnn"]
    return _answers.setdefault((x.device, entry), reason if faster else None)


def _step(layer: Callable[[], Tensor], trainable: list[Tensor]) -> None:
    output = layer()
    if trainable:
        seed = torch.ones_like(output)
        # Retained, since the input or a weight may hang on a graph that the caller still needs.
        torch.autograd.grad(output, trainable, seed, retain_graph=True, allow_unused=True)


@contextlib.contextmanager
def _unnoticed(device: torch.device) -> Iterator[None]:
    """Keep the timed runs from the generators, from checkpointing's hooks and from `explain`."""
    marks = [(choices, len(choices)) for choices in log.open_records]
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        try:
            yield
        finally:
            for choices, length in marks:
                del choices[length:]
