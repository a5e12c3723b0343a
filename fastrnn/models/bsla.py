"""BSLA: BERT, a Siamese BiLSTM and attention (Meng, Shan, Wan and Jia, 2022)."""

from typing import TYPE_CHECKING

from fastrnn.models.encoder import PackedEncoder
from fastrnn.models.siamese import Siamese

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class BSLA(Siamese):
    """Decides whether two sentences mean the same. See `PairModel` for the inputs.

    Args:
        encoder: a BERT-like model from transformers, such as `AutoModel.from_pretrained` gives.
        hidden_size: the BiLSTM's size per direction; by default the encoder's width.
        aligned: compare the sentences position by position instead of pooling them first.
        max_length: the most steps for which packing is checked. Longer batches are padded.
    """

    def __init__(
        self,
        encoder: "PreTrainedModel",
        hidden_size: int | None = None,
        *,
        aligned: bool = False,
        max_length: int = 25,
    ) -> None:
        packed = PackedEncoder(encoder, max_length)
        super().__init__(packed, hidden_size, attention=True, aligned=aligned)
