"""One training step, with nothing in it that waits for the device."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from fastrnn import _torch_compat as compat
from fastrnn.models import PairModel
from fastrnn.training.data.tokens import Tokens, send
from fastrnn.training.runs.loss import Loss
from fastrnn.training.settings import Settings

# A batch with a longer sentence is learnt in parts, so that it needs no more memory than this.
_STEPS_AT_ONCE = 96


def prefers_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return compat.cpu_has_bfloat16()


def parameter_groups(model: nn.Module, settings: Settings) -> list[dict]:
    """Group by learning rate. Biases and norms do not decay."""
    rates = {"encoder": settings.encoder_lr, "head": settings.head_lr}
    groups: dict[tuple[float | None, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        rate = rates.get(name.partition(".")[0], settings.lr)
        decay = settings.weight_decay if parameter.dim() > 1 else 0.0
        groups.setdefault((rate, decay), []).append(parameter)
    return [
        {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay}
        for (rate, decay), parameters in groups.items()
    ]


def rate_factor(step: int, total: int, warmup: float) -> float:
    """Rise linearly over the first `warmup` share of the steps, then fall linearly."""
    rising = round(warmup * total)
    return (step + 1) / rising if step < rising else (total - step) / (total - rising)


class Step:
    """Forward, backward, clipping and AdamW.

    Args:
        replicate: wraps a module for several processes, of which this one is `rank` of `world`.
        compiled: run full batches through `torch.compile`, as CUDA graphs on a GPU.
    """

    def __init__(
        self,
        model: PairModel,
        settings: Settings,
        *,
        replicate: Callable[[nn.Module], nn.Module] = lambda module: module,
        rank: int = 0,
        world: int = 1,
        compiled: bool = False,
    ) -> None:
        self.model, self.settings, self.rank, self.world = model, settings, rank, world
        self.parameters = list(model.parameters())
        self.device = self.parameters[0].device
        self.bf16 = settings.precision == "bf16" or (
            settings.precision == "auto" and prefers_bf16(self.device)
        )
        self.optimizer = torch.optim.AdamW(parameter_groups(model, settings), fused=True)
        self.eager = replicate(Loss(model, settings.negatives or 0.0))
        self.compiled = torch.compile(self.eager, mode="reduce-overhead") if compiled else None

    def __call__(
        self,
        tokens: Tokens,
        labels: np.ndarray,
        indices: np.ndarray,
        factor: float = 1.0,
        meanings: np.ndarray | None = None,
    ) -> Tensor:
        """Learn from this process's share of the pairs `indices`, at `factor` times the rates.

        Returns, on the device, the share's summed loss, its number of right answers, and the
        gradient norm before clipping. Weights are left alone if the norm is not finite.
        """
        share = indices[self.rank :: self.world]
        # A process left without a pair must still join the exchange of gradients.
        counts = float(len(share) > 0)
        share = share if counts else indices[:1]
        parts = [share]
        if tokens.lengths[:, share].max() > _STEPS_AT_ONCE:
            parts = list(tokens.by_length(share, 2 * len(share) * _STEPS_AT_ONCE))
        # An epoch's short last batch is not worth a graph of its own.
        usual = len(indices) == self.settings.batch_size and len(parts) == 1
        graph, totals = self.compiled if usual else None, torch.zeros(2, device=self.device)
        for part in parts:
            batch = tokens.batch(part, self.model, self.device, bucketed=graph is not None)
            meaning = np.stack([part, part]) if meanings is None else meanings[:, part]
            known = (send(torch.from_numpy(v), self.device) for v in (labels[part], meaning))
            if graph is not None:
                torch.compiler.cudagraph_mark_step_begin()
            exchanges = part is parts[-1] or self.world == 1
            with nullcontext() if exchanges else self.eager.no_sync():  # type: ignore[operator]
                with (
                    torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16),
                    nullcontext() if graph is None else compat.allow_rnn(),
                ):
                    run = self.eager if graph is None else graph
                    loss, sums = run(batch, next(known).float(), next(known))
                # Processes average their gradients; this makes that the mean over the whole batch.
                (loss * (counts * self.world / len(indices))).backward()
            totals += sums * counts
        return torch.cat([totals, self._update(factor).reshape(1)])

    def _update(self, factor: float) -> Tensor:
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        # Fused AdamW divides by `grad_scale` as it reads, which saves clipping's pass over memory.
        scale = (norm.float() / self.settings.clip).clamp(min=1.0) if self.settings.clip else None
        vars(self.optimizer).update(grad_scale=scale, found_inf=(~norm.isfinite()).float())
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm
