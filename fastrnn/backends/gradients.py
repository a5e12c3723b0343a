"""Gradients through a graph of plain torch operations, for a backward pass that needs them."""

from collections.abc import Sequence
from typing import Any

import torch

from fastrnn.calls import Tensors


def differentiate(
    outputs: Tensors, d_outputs: Tensors, inputs: Sequence[Any], needs: Sequence[bool]
) -> Tensors:
    """Inside a backward pass, return each input's gradient through another graph, or None."""
    used = [
        (output, grad)
        for output, grad in zip(outputs, d_outputs, strict=True)
        if output is not None and grad is not None and output.requires_grad
    ]
    if not used:
        return [None] * len(needs)
    grads = torch.autograd.grad(
        [output for output, _ in used],
        [tensor for tensor, need in zip(inputs, needs, strict=True) if need],
        [grad for _, grad in used],
        retain_graph=True,
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )
    return spread(grads, needs)


def spread(grads: Tensors, needs: Sequence[bool]) -> Tensors:
    remaining = iter(grads)
    return [next(remaining) if need else None for need in needs]
