"""Sentence-pair models, as plain modules for any training loop."""

from fastrnn.models.abcnn import ABCNN
from fastrnn.models.base import PairModel
from fastrnn.models.bimpm import BiMPM
from fastrnn.models.bsl import BSL
from fastrnn.models.bsla import BSLA
from fastrnn.models.capsule_bigru import CapsuleBiGRU
from fastrnn.models.embedding import WordEmbedding
from fastrnn.models.esim import ESIM
from fastrnn.models.siamese_lstm import SiameseLSTM
from fastrnn.models.sla import SLA

__all__ = [
    "ABCNN",
    "BSL",
    "BSLA",
    "ESIM",
    "SLA",
    "BiMPM",
    "CapsuleBiGRU",
    "PairModel",
    "SiameseLSTM",
    "WordEmbedding",
]
