"""The compiled modules, and the one place where tensors become pointers."""

import functools
import importlib
from types import ModuleType

from torch import Tensor  # torch comes first, so that the CPU kernels share its OpenMP threads


@functools.cache
def load(name: str) -> ModuleType:
    """Import the compiled module for "cpu" or "cuda"; raise ImportError if that fails."""
    try:
        return importlib.import_module(f"fastrnn._{name}")
    except ModuleNotFoundError:
        needs = "nvcc on the PATH" if name == "cuda" else "a C++ compiler"
        raise ImportError(f"the {name} kernels were not built; install with {needs}") from None


class Pointers(list[Tensor]):
    """Gives addresses, and keeps any copy that it makes alive for as long as it lives itself."""

    def dense(self, *tensors: Tensor | None) -> list[int]:
        """Return the address of each tensor, made contiguous; 0 for None."""
        addresses = []
        for tensor in tensors:
            if tensor is None:
                addresses.append(0)
                continue
            if not tensor.is_contiguous():
                tensor = _backed(tensor).contiguous()
                self.append(tensor)
            addresses.append(tensor.data_ptr() or _backed(tensor).data_ptr())
        return addresses

    def rows(self, tensor: Tensor | None) -> tuple[int, int, int]:
        """Return the address and two strides of (outer, inner, features), with dense features.

        A 2-D tensor has no outer dimension.
        """
        if tensor is None:
            return 0, 0, 0
        strides = tensor.stride()
        if strides[-1] != 1:
            tensor = _backed(tensor).contiguous()
            self.append(tensor)
            strides = tensor.stride()
        address = tensor.data_ptr() or _backed(tensor).data_ptr()
        return address, strides[0] if len(strides) == 3 else 0, strides[-2]


def _backed(tensor: Tensor) -> Tensor:
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(f"a tensor of size {list(tensor.shape)} has had its storage freed")
    return tensor
