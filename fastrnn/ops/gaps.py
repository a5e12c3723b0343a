"""`mask=`: the steps that count move to the front of their sequence, which then has a length.

So every back end serves it, torch's layer included, and none works on a masked step.
"""

from typing import Any

import torch
from torch import Tensor

from fastrnn.backends.reference import real_steps


class Gaps:
    """`mask` is (steps, batch), or packed by `batch_sizes`."""

    def __init__(
        self, mask: Tensor, batch: int, lengths: Tensor | None, batch_sizes: Tensor | None
    ) -> None:
        device, self.lead, self.packed = mask.device, mask.shape, None
        if batch_sizes is not None:
            real = real_steps(batch_sizes, batch, device)
            self.packed = real.flatten().cumsum(0) - 1  # the row of each step, or of one before it
            mask = mask[self.packed].view_as(real) & real
        elif lengths is not None:
            if not torch.jit.is_tracing() and lengths.shape != (batch,):
                raise ValueError(f"lengths must hold one integer for each of the {batch} sequences")
            mask = mask & real_steps(lengths, mask.shape[0], device).T
        self.shape, self.lengths = mask.shape, mask.sum(0)
        if lengths is not None:  # one that is out of range stays so, to be refused
            lengths = lengths.to(device)
            self.lengths = self.lengths.where((lengths >= 0) & (lengths <= mask.shape[0]), lengths)
        rows, kept = torch.arange(mask.numel(), device=device), mask.long().cumsum(0)
        moves = torch.where(mask, -(~mask).long().cumsum(0), kept[-1:] - kept)
        self.to = rows + moves.flatten() * batch
        self.source = rows.scatter(0, self.to, rows)
        if batch_sizes is not None:
            self.real = real.flatten()
            self.to = self.to[self.real]

    def close(self, values: Tensor) -> Tensor:
        """Return (steps, batch, ...), from the input's layout."""
        if self.packed is None:
            values, source = values.flatten(0, 1), self.source
        else:
            source = self.packed[self.source]
        return values.index_select(0, source.to(values.device)).view(*self.shape, values.shape[1])

    def close_resets(self, resets: Tensor) -> Tensor:
        """A reset in a gap takes effect at the step that ends the gap."""
        if self.packed is not None:
            resets = resets[self.packed] & self.real.to(resets.device)
        seen = resets.reshape(self.shape).cumsum(0).flatten()[self.source].view(self.shape)
        return seen.diff(dim=0, prepend=torch.zeros_like(seen[:1])) > 0

    def reopen(self, values: Tensor | None) -> Any:
        if values is None:
            return None
        rows = values.flatten(0, 1).index_select(0, self.to.to(values.device))
        return rows.view(*self.lead, values.shape[2])
