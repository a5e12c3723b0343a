"""The Siamese LSTM (Mueller and Thyagarajan, 2016), in the BSLA paper's bidirectional form."""

from torch import nn

from fastrnn.models.embedding import WordEmbedding
from fastrnn.models.siamese import Siamese


class SiameseLSTM(Siamese):
    """Compares the last states of a BiLSTM, which is as wide as the embedding by default."""

    def __init__(self, embedding: WordEmbedding, hidden_size: int | None = None) -> None:
        super().__init__(embedding, hidden_size, attention=False, slope=96, centre=0.85)
        # The authors start with open forget gates, so that the first words reach the last state.
        for name in ("bias_ih_l0", "bias_ih_l0_reverse"):
            nn.init.constant_(self.lstm.get_parameter(name).chunk(4)[1], 2.5)
