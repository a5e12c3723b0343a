"""ONNX Runtime and OpenVINO as contenders, where they are installed."""

import io
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn


def runtimes(module: nn.Module, x: Tensor, state: Any) -> dict[str, Callable[[], object]]:
    """Return calls that run a stock layer on the CPU in float32, with torch's number of threads."""
    makers = {"ONNX Runtime": ("onnxruntime", _onnx_runtime), "OpenVINO": ("openvino", _openvino)}
    available = {name: make for name, (package, make) in makers.items() if find_spec(package)}
    if not available or not find_spec("onnx"):
        return {}
    states = () if state is None else state if isinstance(state, tuple) else (state,)
    feed = {f"input{i}": tensor.numpy() for i, tensor in enumerate((x, *states))}
    file: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (x, state), file, input_names=list(feed), dynamo=False)
    return {name: make(file.getvalue(), feed) for name, make in available.items()}


def _onnx_runtime(model: bytes, feed: dict[str, Any]) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def _openvino(model: bytes, feed: dict[str, Any]) -> Callable[[], object]:
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()
