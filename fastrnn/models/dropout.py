"""Dropout for the CPU that spends 16 random bits on an element instead of a Bernoulli draw."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastrnn.ops.masks import dropout_mask


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`F.dropout` with `p` rounded to a multiple of 1/65536."""
    if not training or inplace or not 0 < p < 1:
        return F.dropout(input, p, training, inplace)
    return input * dropout_mask(input.shape, p, input)


class Dropout(nn.Dropout):
    """Uses `dropout` on the CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and not torch.compiler.is_compiling():
            return dropout(input, self.p, self.training)
        return super().forward(input)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention`, whose fused CPU kernel has no dropout, on `dropout`."""
    if not dropout_p or is_causal or enable_gqa or attn_mask is None:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, torch.finfo(torch.float32).min)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights = torch.add(attn_mask, query @ key.mT, alpha=scale).softmax(-1)
    return dropout(weights, dropout_p).to(value.dtype) @ value


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.dropout: dropout,
    F.scaled_dot_product_attention: attention,
}


class CheapDropout(TorchFunctionMode):
    """Within this context any model draws its masks with `dropout`; no module is changed."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))
