"""SLA: BSLA with word embeddings in place of BERT."""

from fastrnn.models.embedding import WordEmbedding
from fastrnn.models.siamese import Siamese


class SLA(Siamese):
    """The BiLSTM is as wide as the embedding by default. `aligned` is as for `BSLA`."""

    def __init__(
        self, embedding: WordEmbedding, hidden_size: int | None = None, *, aligned: bool = False
    ) -> None:
        super().__init__(
            embedding, hidden_size, attention=True, aligned=aligned, slope=192, centre=0.95
        )
