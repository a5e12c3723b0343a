"""Run a transformers encoder on packed rows, where that gives what padding gives."""

import inspect
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fastrnn.backends.reference import real_steps
from fastrnn.models.dropout import CheapDropout
from fastrnn.models.packing import Packing, lay_out, pack

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class PackedEncoder(nn.Module):
    """Last hidden states of a BERT-like `model`, whose unused pooler is removed.

    Attributes:
        packs: whether batches are packed. It starts true if a packed probe, with a sentence of
            `max_length` tokens, matched the padded one.
        cheap_dropout: whether training on the CPU draws its masks with `CheapDropout`.
    """

    def __init__(self, model: "PreTrainedModel", max_length: int) -> None:
        super().__init__()
        if "add_pooling_layer" in inspect.signature(type(model).__init__).parameters:
            model.register_module("pooler", None)
        self.model = model
        self.width: int = model.config.hidden_size
        self.cheap_dropout = True
        self.max_length = max_length
        self.first_position = 0
        self.packs = self._probe()
        self.register_load_state_dict_post_hook(PackedEncoder._probe_again)

    def plan(self, lengths: Tensor, steps: int, *, bucketed: bool = False) -> Packing | None:
        """Return the packing of a batch, or None if it is to stay padded."""
        # A file would keep the example's packing for all other input.
        exporting = torch.jit.is_tracing() or torch.compiler.is_exporting()
        if exporting or not self.packs or steps > self.max_length:
            return None
        return pack(lengths.tolist(), steps, bucketed=bucketed)

    def forward(self, ids: Tensor, lengths: Tensor, packing: Packing | None = None) -> Tensor:
        """Return (sentences, steps, width). What lies past a sentence's end means nothing."""
        cheap = (
            self.cheap_dropout
            and self.training
            and ids.is_cpu
            and not torch.compiler.is_compiling()
            # A recomputed forward pass runs outside the context and would draw other masks.
            and not any(vars(part).get("gradient_checkpointing") for part in self.modules())
        )
        with CheapDropout() if cheap else nullcontext():
            return self._padded(ids, lengths) if packing is None else self._packed(ids, packing)

    def _padded(self, ids: Tensor, lengths: Tensor) -> Tensor:
        real = real_steps(lengths, ids.shape[1], ids.device)
        return self.model(input_ids=ids, attention_mask=real.long()).last_hidden_state

    def _packed(self, ids: Tensor, packing: Packing) -> Tensor:
        sentence, position, slot = (part.to(ids.device) for part in packing)
        # Spare slots attend to each other, so that no softmax is left without a key.
        together = sentence[:, None, :, None] == sentence[:, None, None, :]
        states = self.model(
            input_ids=ids[sentence, position],
            attention_mask=torch.where(together, 0.0, -torch.inf).to(self.model.dtype),
            position_ids=position + self.first_position,
        ).last_hidden_state
        return states.flatten(0, 1).index_select(0, slot.flatten()).unflatten(0, slot.shape)

    def _probe_again(self, incompatible_keys: object) -> None:
        """Trained weights can mix neighbours where freshly initialised ones did not."""
        self.packs = self.packs and self._probe()

    @torch.no_grad()
    def _probe(self) -> bool:
        """Find the position numbering under which packed equals padded, if there is one."""
        config, device, steps = self.model.config, self.model.device, self.max_length
        pad = getattr(config, "pad_token_id", None) or 0
        sizes = [min(3, steps), steps, min(5, steps)]
        lengths = torch.tensor(sizes, device=device)
        real = real_steps(lengths, steps, device)
        draws = torch.randint(1, config.vocab_size, real.shape, generator=torch.Generator())
        ids = (pad + draws.to(device) * real) % config.vocab_size
        # One row, at least as wide as any that `pack` makes.
        packing = lay_out(sizes, steps, [[0, 1, 2]], steps + 64)
        was_training = self.model.training
        self.model.eval()
        try:
            expected = self._padded(ids, lengths)[real]
            # BERT counts positions from zero, RoBERTa from just past its padding token.
            for self.first_position in (0, pad + 1):  # noqa: B020
                try:
                    found = self._packed(ids, packing)[real]
                except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
                    return False  # it takes no position ids, or no mask per query
                if torch.allclose(found, expected, rtol=1e-4, atol=1e-4):
                    return True
            return False
        finally:
            self.model.train(was_training)
