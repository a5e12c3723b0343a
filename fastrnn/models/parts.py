"""Steps that several models share. A batch holds all first sentences, then all second ones."""

import torch
from torch import Tensor, nn

from fastrnn import ManhattanHead
from fastrnn.backends.reference import real_steps


def real_tokens(ids: Tensor, lengths: Tensor) -> Tensor:
    """Return (sentences, steps, 1), false in the padding."""
    return real_steps(lengths, ids.shape[1], ids.device).unsqueeze(2)


def partners(x: Tensor) -> Tensor:
    """Put in each sentence's place the other sentence of its pair."""
    return x.roll(len(x) // 2, 0)


def both_ways(table: Tensor) -> Tensor:
    """Turn (pairs, ..., first's steps, second's steps) into one table for each sentence."""
    return torch.cat([table, table.mT])


def side_by_side(x: Tensor) -> Tensor:
    """Turn (sentences, features) into (pairs, 2 * features)."""
    return torch.cat(x.chunk(2), 1)


def last_states(h: Tensor) -> Tensor:
    """Turn a bidirectional layer's final state into (sentences, 2 * hidden)."""
    return torch.cat(h.unbind(), 1)


def align(x: Tensor, real: Tensor, scale: float = 1.0) -> Tensor:
    """For each token, average the other sentence's tokens by the softmax of their dot products."""
    first, second = x.chunk(2)
    scores = both_ways(first @ second.mT) * scale
    weights = scores.masked_fill(~partners(real).mT, torch.finfo(scores.dtype).min).softmax(2)
    return weights @ partners(x * real)


def mean_over_tokens(x: Tensor, real: Tensor) -> Tensor:
    return (x * real).sum(1) / real.sum(1).clamp(min=1)


def similarity_head(dim: int, slope: float, centre: float) -> ManhattanHead:
    """Return a head that starts as `slope * (mean similarity - centre)`.

    With `centre` near what the untrained model gives, it learns from the first step, where a random
    head must first find its signs.
    """
    head = ManhattanHead(dim)
    nn.init.constant_(head.weight, slope / dim)
    nn.init.constant_(head.bias, -slope * centre)
    return head


def similarity_logits(head: ManhattanHead, features: Tensor) -> Tensor:
    # The logit is a small difference of large sums, which 16 bits would round away.
    with torch.autocast(features.device.type, enabled=False):
        features, pairs = features.to(head.weight.dtype), features.shape[0] // 2
        return head(features[:pairs], features[pairs:])
