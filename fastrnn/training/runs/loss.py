"""What training minimises."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from fastrnn.models import PairModel
from fastrnn.models.parts import similarity_logits
from fastrnn.models.siamese import Siamese
from fastrnn.training.data.pairs import Pairs
from fastrnn.training.data.tokens import Batch


def meanings(pairs: Pairs) -> np.ndarray:
    """Number the sentences, (2, pairs), so that those which a chain of matches joins are equal."""
    numbers: dict[str, int] = {}
    sides = pairs.text_a, pairs.text_b
    nodes = np.array([[numbers.setdefault(text, len(numbers)) for text in side] for side in sides])
    edges = nodes[:, np.array(pairs.labels, bool)]
    graph = coo_array((np.ones(edges.shape[1]), edges), shape=(len(numbers), len(numbers)))
    return connected_components(graph, directed=False)[1][nodes]


class Loss(nn.Module):
    """Binary cross-entropy, plus `negatives` times a loss for search.

    In that one, each sentence of a match must pick its partner from the batch's other side. Those
    that are known to mean the same are left out of the choice.
    """

    def __init__(self, model: PairModel, negatives: float) -> None:
        super().__init__()
        self.model, self.negatives = model, negatives

    def forward(self, batch: Batch, target: Tensor, meaning: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum to minimise; and the sum of the cross-entropy, and the right answers."""
        search: Tensor | float = 0.0
        if self.negatives and isinstance(self.model, Siamese):
            vectors = self.model.embed(*batch).to(self.model.head.weight.dtype)
            logits = similarity_logits(self.model.head, vectors).float()
            with torch.autocast(target.device.type, enabled=False):
                table = self.model.head.all_pairs(*vectors.chunk(2))
            alike = (meaning[0].unsqueeze(1) == meaning[1]).fill_diagonal_(False)
            table = table.masked_fill(alike, -torch.inf)
            chances = table.log_softmax(0).diagonal() + table.log_softmax(1).diagonal()
            search = -(chances * target).sum() / 2
        else:
            logits = self.model(*batch).float()
        entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="sum")
        right = ((logits > 0) == target).sum()
        return entropy + self.negatives * search, torch.stack([entropy.detach(), right])
