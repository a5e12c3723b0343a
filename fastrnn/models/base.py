"""What the trainer asks of a sentence-pair model."""

import torch
from torch import Tensor, nn

from fastrnn.models.packing import Packing


class PairModel(nn.Module):
    """Maps pairs of tokenised sentences to one logit each, positive for "the same meaning".

    `ids` is (2 * pairs, steps), padded on the right: all the first sentences, then all the
    second ones. `lengths` is (2 * pairs,).

    The trainer gives the submodules named `encoder` and `head` learning rates of their own.
    """

    def plan(self, lengths: Tensor, steps: int, *, bucketed: bool = False) -> Packing | None:
        """Prepare on the host what a call with these lengths would otherwise have to wait for."""
        return None

    def score(
        self, ids: Tensor, lengths: Tensor, packing: Packing | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the logits (pairs,) and, if there are any, attention weights shaped like `ids`."""
        if not torch.jit.is_tracing() and (
            ids.dim() != 2 or ids.shape[0] % 2 or not ids.numel() or lengths.shape != ids.shape[:1]
        ):
            raise ValueError(
                "expected ids of shape (2 * pairs, steps) and lengths of shape (2 * pairs,), "
                f"got {tuple(ids.shape)} and {tuple(lengths.shape)}"
            )
        return self._score(ids, lengths, packing)

    def _score(
        self, ids: Tensor, lengths: Tensor, packing: Packing | None
    ) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def forward(self, ids: Tensor, lengths: Tensor, packing: Packing | None = None) -> Tensor:
        """Return the logits (pairs,)."""
        return self.score(ids, lengths, packing)[0]
