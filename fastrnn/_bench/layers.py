"""One recurrent layer's shape, and the contenders that run it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fastrnn
from fastrnn._bench import peers, timing
from fastrnn.cells.registry import CELLS
from fastrnn.ops import log

OURS, STOCK, LENGTHS = "fastrnn", "torch.nn", "fastrnn, lengths="


@dataclass(frozen=True)
class Workload:
    cell: str  # "LSTM", "GRU" or "RNN"
    input: int
    hidden: int
    layers: int = 1
    directions: int = 1
    batch: int = 1
    steps: int = 1
    shortest: int | None = None  # lengths spread evenly from here to `steps`
    train: bool = True  # forward and backward, with the input's and the weights' gradients
    batch_first: bool = False
    proj: int = 0

    @property
    def lengths(self) -> Tensor:
        return torch.linspace(self.steps, self.shortest or self.steps, self.batch).round().long()

    @property
    def ragged(self) -> bool:
        return self.shortest not in (None, self.steps)

    @property
    def flops(self) -> float:
        """Of the matrix products, on real tokens."""
        gates = CELLS[{"RNN": "rnn_tanh"}.get(self.cell, self.cell.lower())].gates * self.hidden
        width = self.proj or self.hidden
        inputs = self.input + (self.layers - 1) * self.directions * width
        weights = gates * (inputs + self.layers * width) + self.layers * self.proj * self.hidden
        return (6 if self.train else 2) * self.directions * weights * int(self.lengths.sum())

    def module(self, library: Any, **keywords: Any) -> nn.RNNBase:
        if self.proj:
            keywords["proj_size"] = self.proj
        shape = {"batch_first": self.batch_first, "bidirectional": self.directions == 2}
        return getattr(library, self.cell)(
            self.input, self.hidden, self.layers, **shape, **keywords
        )


@dataclass(frozen=True)
class Result:
    seconds: dict[str, float]
    served_by: str
    ours: Callable[[], object]  # the call that was timed
    errors: dict[str, float] = field(default_factory=dict)  # in int8: each one's against float32

    @property
    def best_peer(self) -> str:
        return min(
            (n for n in self.seconds if not n.startswith(OURS)), key=self.seconds.__getitem__
        )

    @property
    def ratio(self) -> float:
        return self.seconds[self.best_peer] / self.seconds[OURS]


def runner(
    forward: Callable[[], Tensor], leaves: list[Tensor], backend: str | None = None
) -> Callable[[], tuple[Tensor, ...]]:
    """Return a call that gives the output, and the gradients of `leaves` if there are any."""
    seed: list[Tensor] = []

    def run() -> tuple[Tensor, ...]:
        out = forward()
        if not leaves:
            return (out,)
        if not seed:
            seed.append(torch.arange(out.numel(), device=out.device).cos().view(out.shape).to(out))
        return out, *torch.autograd.grad(out, leaves, seed)

    return run if backend is None else fastrnn.backend(backend)(run)


def compare(
    contenders: timing.Contenders, dtype: torch.dtype, seconds: float, settle: bool = False
) -> Result:
    """Check that each contender named after a peer agrees with ours, then time them all."""
    with log.record() as choices:
        ours: Any = contenders[OURS]()
    # Loose, because a GPU's float32 is TF32: this catches a different computation, not rounding.
    tolerance = 0.1 if dtype.itemsize <= 2 else 0.02 if ours[0].is_cuda else 2e-3
    for name, run in contenders.items():
        for mine, theirs in zip(ours, () if name.startswith(OURS) else run(), strict=False):  # type: ignore[call-overload]
            theirs = torch.as_tensor(theirs).float().reshape(mine.shape)
            if not (mine - theirs).norm() <= tolerance * theirs.norm():
                raise RuntimeError(f"fastrnn and {name} give different results")
    served_by = ", ".join(sorted({choice.backend for choice in choices}))
    errors, runs = {}, dict[str, Any](contenders)
    if dtype == torch.int8:
        exact = runs[STOCK]()[0].flatten()
        for name in runs.keys() - {LENGTHS}:
            found = torch.as_tensor(runs[name]()[0]).flatten()
            errors[name] = ((found - exact).norm() / exact.norm()).item()
    return replace(timed(contenders, seconds, served_by, settle), errors=errors)


def timed(
    contenders: timing.Contenders, seconds: float, served_by: str, settle: bool = False
) -> Result:
    ours = contenders[OURS] if torch.is_grad_enabled() else torch.no_grad()(contenders[OURS])
    return Result(timing.medians(contenders, seconds, settle), served_by, ours)


def measure(
    work: Workload,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    backend: str | None = None,
    seconds: float = 2.0,
    runtimes: bool = False,
    frozen: torch.dtype | None = None,
) -> Result:
    """Time a workload beside torch.nn and, with `runtimes`, the inference runtimes at hand.

    With `frozen`, ours is frozen to that dtype; for int8 the runtimes' quantised forms join too.
    """
    torch.manual_seed(0)
    # In bfloat16 torch copies cuDNN's weights on every call, so its fair mark is float16.
    peer_dtype = torch.float16 if dtype == torch.bfloat16 and device != "cpu" else dtype
    stock = work.module(nn, device=device, dtype=peer_dtype).train(work.train)
    ours = work.module(fastrnn, device=device, dtype=dtype).train(work.train)
    ours.load_state_dict(stock.state_dict())
    ours = fastrnn.freeze(ours, frozen) if frozen else ours
    lead = (work.batch, work.steps) if work.batch_first else (work.steps, work.batch)
    x = torch.randn(*lead, work.input, device=device)

    streams = work.steps < 10 and not work.train  # and so carries a state

    def contender(module: nn.RNNBase, **keywords: Tensor) -> Callable[[], object]:
        given: Any = x.to(peer_dtype if module is stock else dtype, copy=True)
        if work.ragged and not keywords:
            given = pack_padded_sequence(given, work.lengths, work.batch_first)
        packed = isinstance(given, PackedSequence)
        leaves = [
            (given.data if packed else given).requires_grad_(work.train),
            *module.parameters(),
        ]
        own = stock if frozen else module
        state = own(given)[1] if streams else None

        def forward() -> Tensor:
            out = module(given, state, **keywords)[0]
            return out.data if packed else out

        return runner(forward, leaves if work.train else [], backend if module is ours else None)

    with torch.set_grad_enabled(work.train):
        contenders = {OURS: contender(ours), STOCK: contender(stock)}
        if work.ragged:
            contenders[LENGTHS] = contender(ours, lengths=work.lengths)
        others = {}
        if runtimes and device == "cpu" and dtype == torch.float32:
            others = peers.runtimes(
                stock, x, stock(x)[1] if streams else None, frozen == torch.int8
            )
        return compare(contenders | others, frozen or dtype, seconds, settle=bool(others))
