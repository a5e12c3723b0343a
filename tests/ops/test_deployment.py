"""Files that run without fastrnn: TorchScript and ONNX."""

import io

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import fastrnn
from tests.support.modules import (
    INPUT,
    any_module,
    assert_all_close,
    call,
    each_kind,
    each_layer,
    each_module,
    floats,
    sample,
    trace,
    with_stock,
)
from tests.support.targets import CPU

pytestmark = pytest.mark.filterwarnings("ignore")
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "tracing"])


def reloaded(script):
    assert "fastrnn::" not in str(script.inlined_graph)
    file = io.BytesIO()
    torch.jit.save(script, file)
    file.seek(0)
    return torch.jit.load(file)


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


class Scorer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, dim = layer, layer.hidden_size * (1 + layer.bidirectional)
        self.pool = fastrnn.AttentionPooling(dim, query_dim=INPUT)
        self.head = fastrnn.ManhattanHead(dim)

    def forward(self, x, lengths):
        out, state = self.layer(x, lengths=lengths)
        pooled, weights = self.pool(out, lengths, x[:, 0])
        return out, *floats(state), weights, self.head(pooled, pooled.flip(0))


@pytest.mark.parametrize(
    "kind", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell", "pooling"]
)
def test_script_shares_the_parameters(kind):
    ours, exact = any_module(kind, CPU)
    script, x = torch.jit.script(Holder(ours)), sample(kind)
    assert [p.data_ptr() for p in script.parameters()] == [p.data_ptr() for p in ours.parameters()]
    assert_all_close(trace(reloaded(script), (x,), call), trace(exact, (x,), call))


@each_kind
def test_scripting_leaves_the_eager_model_alone(kind):
    ours, create = with_stock(kind, CPU)[0], torch.jit._recursive.create_script_module
    model = Holder(Holder(ours))
    model.again = ours
    torch.jit.script(model)
    assert model.inner.inner is ours and type(ours) is getattr(fastrnn, kind)
    assert fastrnn.explain(model, sample(kind)).backends == {"cpu"}
    assert torch.jit._recursive.create_script_module is create


def test_script_of_the_head():
    head, (p, q) = fastrnn.ManhattanHead(INPUT), torch.randn(2, 3, INPUT)
    torch.testing.assert_close(reloaded(torch.jit.script(head))(p, q), head(p, q))


def test_script_never_drops_a_forward_or_an_option():
    class Doubled(fastrnn.GRU):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    for layer, words in ((Doubled(2, 3), "subclass"), (fastrnn.GRU(2, 3, zoneout=0.1), "zoneout")):
        holder = Holder(layer)
        with pytest.raises(RuntimeError, match=words):
            torch.jit.script(holder)
        assert holder.inner is layer


@each_module
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_trace_runs_at_another_size(kind):
    ours, exact = any_module(kind, CPU)
    traced, x = reloaded(torch.jit.trace(ours, sample(kind))), sample(kind, 9, 4)
    assert_all_close(floats(traced(x)), floats(exact(x.double())))


def test_trace_with_lengths():
    model = Scorer(fastrnn.LSTM(INPUT, 4, 2, batch_first=True, bidirectional=True))
    traced = reloaded(torch.jit.trace(model, (torch.randn(2, 3, INPUT), torch.tensor([3, 1]))))
    inputs = torch.randn(3, 9, INPUT), torch.tensor([2, 0, 7])
    assert_all_close(traced(*inputs), model(*inputs))


def through_onnx(model, example, inputs, dynamo, folder):
    """Export with the leading dimensions free; return the nodes' types and the results."""
    path, names = folder / "model.onnx", [f"input{i}" for i in range(len(example))]
    free = [range(max(1, t.dim() - 1)) for t in example]
    if dynamo:
        shapes = {"dynamic_shapes": [dict.fromkeys(f, torch.export.Dim.DYNAMIC) for f in free]}
    else:
        axes = zip(names, free, strict=True)
        shapes = {"dynamic_axes": {n: {d: f"{n}_{d}" for d in f} for n, f in axes}}
    torch.onnx.export(model.eval(), example, path, input_names=names, dynamo=dynamo, **shapes)
    onnx.checker.check_model(path)
    feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    results = onnxruntime.InferenceSession(path).run(None, feed)
    return {node.op_type for node in onnx.load(path).graph.node}, map(torch.from_numpy, results)


@each_exporter
@each_layer
def test_onnx_at_another_length_and_batch(kind, dynamo, tmp_path):
    ours, stock = with_stock(kind, CPU, num_layers=2, bidirectional=True, bias=kind != "GRU")
    x = sample(kind, 37, 5)
    nodes, results = through_onnx(ours, (sample(kind, 9, 3),), (x,), dynamo, tmp_path)
    assert kind in nodes
    assert_all_close(results, floats(stock(x.double())))


@each_exporter
@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell"])
def test_onnx_of_a_cell(kind, dynamo, tmp_path):
    ours, stock = with_stock(kind, CPU)
    x = sample(kind, batch=5)
    _, results = through_onnx(ours, (sample(kind),), (x,), dynamo, tmp_path)
    assert_all_close(results, floats(stock(x.double())))


@pytest.mark.parametrize(
    ("kind", "options", "dynamo"),
    [("LSTM", {}, True), ("LSTM", {}, False), ("GRU", {"reset_after": False}, True)],
)
def test_onnx_with_lengths_pooling_and_head(kind, options, dynamo, tmp_path):
    model = Scorer(
        getattr(fastrnn, kind)(INPUT, 4, batch_first=True, bidirectional=True, **options)
    )
    example = torch.randn(2, 3, INPUT), torch.tensor([3, 1])
    inputs = torch.randn(3, 9, INPUT), torch.tensor([2, 0, 7])
    nodes, results = through_onnx(model, example, inputs, dynamo, tmp_path)
    assert kind in nodes
    assert_all_close(results, model(*inputs))


@each_exporter
def test_onnx_refuses_to_lose_an_option(dynamo, tmp_path):
    layer, x = fastrnn.LSTM(INPUT, 4, layer_norm=True), (sample("LSTM"),)
    with pytest.raises(RuntimeError, match="cannot hold fastrnn's layer_norm"):
        through_onnx(layer, x, x, dynamo, tmp_path)
