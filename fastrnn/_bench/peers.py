"""ONNX Runtime, OpenVINO and the dynamic quantisers as contenders, where they are installed."""

import io
import logging
import tempfile
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Run = Callable[[], object]


def runtimes(module: nn.Module, x: Tensor, state: Any, int8: bool = False) -> dict[str, Run]:
    """Return calls that run a stock layer on the CPU, with torch's number of threads."""
    states = () if state is None else state if isinstance(state, tuple) else (state,)
    feed = {f"input{i}": tensor.numpy() for i, tensor in enumerate((x, *states))}
    file: Any = io.BytesIO()
    found: dict[str, Run] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if find_spec("onnx"):
            torch.onnx.export(module, (x, state), file, input_names=list(feed), dynamo=False)
            if find_spec("onnxruntime"):
                found["ONNX Runtime"] = _onnx_runtime(file.getvalue(), feed)
                if int8 and isinstance(module, nn.LSTM):  # it has no quantised GRU
                    found["ONNX Runtime int8"] = _onnx_runtime(_quantised(file.getvalue()), feed)
            if find_spec("openvino"):
                found["OpenVINO"] = _openvino(file.getvalue(), feed)
        if int8 and not isinstance(module, nn.RNN):
            holder = torch.ao.quantization.quantize_dynamic(
                nn.Sequential(module), dtype=torch.qint8
            )
            found["torch int8"] = lambda: holder[0](x, state)
    return found


def _quantised(model: bytes) -> bytes:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    # Without VNNI its products saturate, unless the weights keep to seven bits.
    vnni = any(on for name, on in torch.cpu.get_capabilities().items() if "vnni" in name)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(
            onnx.load_from_string(model), path, per_channel=True, reduce_range=not vnni
        )
        logging.disable(logging.NOTSET)
        return path.read_bytes()


def _onnx_runtime(model: bytes, feed: dict[str, Any]) -> Run:
    """With IOBinding, which saves it a third of a small step."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding, results = session.io_binding(), session.run(None, feed)
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for output, array in zip(session.get_outputs(), results, strict=True):
        binding.bind_output(output.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    return lambda: session.run_with_iobinding(binding) or results


def _openvino(model: bytes, feed: dict[str, Any]) -> Run:
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()
