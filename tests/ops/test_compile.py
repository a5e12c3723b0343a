"""torch.compile, torch.export, and the operators that they see."""

import io

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.nn.utils.rnn import pack_sequence

import fastrnn
from fastrnn import ops
from fastrnn.ops import log
from tests.support import kernels
from tests.support.kernels import PairCase, RecurrenceCase
from tests.support.modules import (
    INPUT,
    any_module,
    assert_all_close,
    call,
    compare,
    each_layer,
    each_module,
    floats,
    sample,
    trace,
    with_stock,
)
from tests.support.targets import CPU, each_target


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def allow_rnn():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


def compiled(backend="aot_eager", **options):
    return torch.compile(call, backend=backend, fullgraph=True, **options)


@each_target
@each_module
def test_one_graph(target, kind, allow_rnn):
    compare(target, *any_module(kind, target), sample(kind), use=compiled(), stock_use=call)


def test_the_graph_does_not_grow_with_the_length_and_serves_every_length(allow_rnn):
    ours, stock = with_stock("LSTM", CPU, num_layers=2, bidirectional=True, batch_first=True)
    use = compiled(dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for steps in (3, 40, 7):
            compare(CPU, ours, stock, sample("LSTM", 2, steps), use=use, stock_use=call)
    sizes = set()
    for steps in (3, 300):
        recorder = AotEagerAndRecordGraphs()
        torch.compiler.reset()
        trace(ours, (sample("LSTM", 2, steps),), compiled(recorder))
        sizes.add((len(recorder.fw_graphs[0].graph.nodes), len(recorder.bw_graphs[0].graph.nodes)))
    assert len(sizes) == 1


@each_layer
def test_without_the_switch_results_are_still_right(kind):
    use = torch.compile(call, backend="aot_eager")
    compare(CPU, *with_stock(kind, CPU), sample(kind), use=use, stock_use=call)


def test_packed_input(allow_rnn):
    packed = pack_sequence([torch.randn(n, INPUT) for n in (2, 4, 1)], enforce_sorted=False)
    compare(
        CPU, *with_stock("GRU", CPU, bidirectional=True), packed, use=compiled(), stock_use=call
    )


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        rates = {"recurrent_dropout": 0.2, "weight_dropout": 0.2, "zoneout": 0.2, "dropout": 0.2}
        self.lstm = fastrnn.LSTM(INPUT, 8, 2, True, True, layer_norm=True, proj_size=7, **rates)
        self.gru = fastrnn.GRU(7, 4, batch_first=True, bidirectional=True, reset_after=False)
        self.pool, self.head = fastrnn.AttentionPooling(8, query_dim=8), fastrnn.ManhattanHead(8)

    def forward(self, x, lengths):
        out, _, cells = self.lstm(x, lengths=lengths, resets=x[..., 0] > 1, cell_states=True)
        pooled, _ = self.pool(self.gru(out, lengths=lengths)[0], lengths, cells[:, 0])
        return self.head(pooled, pooled.flip(0))


@pytest.mark.parametrize("autocast", [False, True])
def test_inductor_with_every_option(allow_rnn, autocast):
    model, inputs = Everything().eval(), (torch.randn(3, 6, INPUT), torch.tensor([6, 2, 4]))
    with torch.autocast("cpu", enabled=autocast), CPU.serves():
        use = compiled("aot_eager" if autocast else "inductor")
        assert_all_close(trace(model, inputs, use), trace(model, inputs, call))


def test_compiled_training_draws_fresh_masks(allow_rnn):
    model, inputs = Everything(), (torch.randn(3, 6, INPUT), torch.tensor([6, 2, 4]))
    use = compiled()
    with CPU.serves():
        first, second = trace(model, inputs, use), trace(model, inputs, use)
    assert all(t.isfinite().all() for t in first) and not torch.equal(first[0], second[0])


@each_target
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "LSTMCell", "pooling", "head"])
@pytest.mark.parametrize("strict", [False, True])
def test_export_runs_and_trains_at_another_size(target, kind, strict):
    ours, exact = any_module(kind, target)
    example = sample(kind, 100, 4).to(target.device)
    dynamic = [dict.fromkeys(range(example.dim() - 1), torch.export.Dim.DYNAMIC)]
    with torch.no_grad(), fastrnn.backend(target.backend):
        program = torch.export.export(ours, (example,), dynamic_shapes=dynamic, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    x = sample(kind, 7 if target.interpreted else 37, 3)
    compare(target, torch.export.load(file).module(), exact, x)


def test_export_keeps_every_option():
    model, auto = Everything().eval(), torch.export.Dim.DYNAMIC
    example = torch.randn(3, 100, INPUT), torch.tensor([6, 2, 4])
    program = torch.export.export(model, example, dynamic_shapes=({0: auto, 1: auto}, {0: auto}))
    inputs = torch.randn(2, 37, INPUT), torch.tensor([37, 20])
    with log.record() as choices:
        assert_all_close(floats(program.module()(*inputs)), floats(model(*inputs)))
    assert {choice.backend for choice in choices} == {"cpu"}


EVERY_OPTION = RecurrenceCase(
    "lstm", 3, 2, 5, 9, "lengths", 2, True, True, 4, True, True, True, "mask", True
)


@each_target
@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (ops.recurrence, lambda: kernels.recurrence_arguments(EVERY_OPTION)),
        (
            ops.recurrence,
            lambda: kernels.recurrence_arguments(RecurrenceCase("gru", form="packed")),
        ),
        (
            ops.recurrence,
            lambda: kernels.recurrence_arguments(RecurrenceCase(steps=1, form="step")),
        ),
        (ops.pooling, lambda: kernels.pooling_arguments(PairCase())),
        (ops.manhattan, lambda: kernels.manhattan_arguments(PairCase())),
    ],
    ids=["options", "packed", "step", "pooling", "manhattan"],
)
def test_opcheck(target, op, arguments):
    def placed(argument):
        if not torch.is_tensor(argument) or argument.dtype == torch.int64:
            return argument
        if argument.dtype == torch.bool:
            return argument.to(target.device)
        return argument.nan_to_num().to(target.device, torch.float32)

    constants = [placed(argument) for argument in arguments()]
    needs = [
        torch.is_tensor(a) and a.is_floating_point() and i != 6 for i, a in enumerate(constants)
    ]
    leaves = [a.clone().requires_grad_() if n else a for a, n in zip(constants, needs, strict=True)]
    torch.library.opcheck(op.forward_op, (target.backend, True, *leaves))
    *outputs, saved = op.forward_op(target.backend, True, *constants)
    seeds = [torch.randn_like(output) for output in outputs]
    torch.library.opcheck(op.backward_op, (target.backend, saved, seeds, needs, *constants))


def test_the_backward_operator_refuses_buffers_that_do_not_fit():
    arguments = kernels.pooling_arguments(PairCase())
    pooled, weights, saved = ops.pooling.forward_op("auto", True, *arguments)
    needs = [True, False, True, True, True]
    for given, seeds in ((saved[1:], [pooled, weights]), (saved, [pooled[1:], None])):
        with pytest.raises(RuntimeError, match="size"):
            ops.pooling.backward_op("auto", given, seeds, needs, *arguments)
