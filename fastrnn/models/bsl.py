"""BSL: BSLA without attention."""

from typing import TYPE_CHECKING

from fastrnn.models.encoder import PackedEncoder
from fastrnn.models.siamese import Siamese

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class BSL(Siamese):
    """Compares the last states of a BiLSTM over BERT. The arguments are those of `BSLA`."""

    def __init__(
        self, encoder: "PreTrainedModel", hidden_size: int | None = None, *, max_length: int = 25
    ) -> None:
        packed = PackedEncoder(encoder, max_length)
        super().__init__(packed, hidden_size, attention=False)
