import pytest
import torch


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def quick_interpreter(monkeypatch):
    """The interpreter patches triton.language again at each call of a function, which is slow."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    call, patched = interpreter.InterpretedFunction.__call__, set()

    def patched_once(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", patched_once)
