"""Gradients through a graph of torch's own operators, for a backward pass that needs them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastrnn._torch_compat import autograd_in_operator
from fastrnn.calls import Tensors


def differentiate(
    function: Callable[[list[Any]], Tensors],
    inputs: Sequence[Any],
    needs: Sequence[bool],
    d_outputs: Tensors,
) -> Tensors:
    """Inside a backward pass, run `function` again and return each input's gradient, or None."""
    twice = torch.is_grad_enabled()
    with autograd_in_operator():
        # Aliases, so that inputs which depend on each other count once.
        inputs = [
            t if not need else t.view_as(t) if twice else t.detach().requires_grad_()
            for t, need in zip(inputs, needs, strict=True)
        ]
        used = [
            (output, grad)
            for output, grad in zip(function(inputs), d_outputs, strict=False)
            if output is not None and grad is not None and output.requires_grad
        ]
        if not used:
            return [None] * len(needs)
        outputs, seeds = zip(*used, strict=True)
        wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
        grads = torch.autograd.grad(outputs, wanted, seeds, create_graph=twice, allow_unused=True)
    return spread(grads, needs)


def spread(grads: Tensors, needs: Sequence[bool]) -> Tensors:
    remaining = iter(grads)
    return [next(remaining) if need else None for need in needs]
