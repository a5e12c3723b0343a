"""Recurrent and RecurrentCell among torch's tools."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

import fastrnn
from fastrnn.cells import indrnn, peephole_lstm, slstm
from tests.cells.test_kernels import each_cell
from tests.nn.test_load import run_alone
from tests.support import ROOT
from tests.support.modules import assert_all_close, call, floats, trace
from tests.support.steps import as_tuple
from tests.support.targets import CPU


@fastrnn.cell(gates=4, states=2)
def lstm(x, r, state, v):
    i, f, g, o = (a + b for a, b in zip(x, r, strict=True))
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def stack(cell, **options):
    heads = 2 if cell.sizes.recurrent_gates else 1
    return fastrnn.Recurrent(cell, 5, 6, 2, bidirectional=True, heads=heads, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"proj_size": 4},
        {"dropout": 0.3, "zoneout": 0.2},
        {"recurrent_dropout": 0.3, "weight_dropout": 0.3},
    ],
)
def test_a_users_lstm_is_the_built_in_one(options):
    results, x = [], torch.randn(3, 4, 5)
    for make in (fastrnn.LSTM, lambda *a, **k: fastrnn.Recurrent(lstm, *a, **k)):
        torch.manual_seed(1)
        layer = make(5, 6, 2, batch_first=True, bidirectional=True, **options)
        results.append(trace(layer, (x,), lambda m, x: m(x, lengths=[4, 0, 2], cell_states=True)))
        results.append(list(layer.state_dict()))
    assert results[1] == results[3]
    assert_all_close(results[2], results[0])


@each_cell
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"layer_norm": True}])
def test_steps_make_up_the_layer(cell, options):
    layer, step = (
        fastrnn.Recurrent(cell, 5, 16, **options),
        fastrnn.RecurrentCell(cell, 5, 16, **options),
    )
    step.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})

    def stepped(step, x):
        state = None
        for frame in x:
            state = step(frame, state)
        return [s[None] for s in as_tuple(state)]

    for x in (torch.randn(4, 3, 5), torch.randn(4, 5)):
        expected = trace(layer, (x,), lambda m, x: m(x)[1])
        with CPU.serves():
            assert_all_close(trace(step, (x,), stepped), expected, 1e-4)
            with torch.no_grad():
                assert_all_close(results := stepped(step, x), expected[: len(results)], 1e-4)


def test_the_other_states_at_each_step():
    layer, sequences = stack(slstm), [torch.randn(n, 5) for n in (2, 4)]
    _, (h, *others), cells = layer(pack_sequence(sequences, enforce_sorted=False), cell_states=True)
    for state, each in zip(others, cells, strict=True):
        padded = pad_packed_sequence(each)[0]
        torch.testing.assert_close(padded[[1, 3], [0, 1], :6], state[2])
        torch.testing.assert_close(padded[0, :, 6:], state[3])
        state.detach_()


def test_bad_states_are_refused():
    layer, x, good = fastrnn.Recurrent(slstm, 5, 6), torch.randn(2, 3, 5), torch.zeros(1, 3, 6)
    wide = torch.zeros(1, 3, 7)
    for hx, reason in [
        (good, "tuple of 4 states"),
        ((good,) * 3, "tuple of 4 states"),
        ((good, good, wide, good), "of one size"),
        ((good, wide, wide, wide), r"size \(1, 3, 6\), got \[1, 3, 7\]"),
    ]:
        for mode in (torch.no_grad, torch.enable_grad):
            with mode(), pytest.raises(RuntimeError, match=reason):
                layer(x, hx)


@each_cell
def test_second_derivatives(cell):
    layer = fastrnn.Recurrent(cell, 2, 3, dtype=torch.float64)
    step = fastrnn.RecurrentCell(cell, 2, 3, dtype=torch.float64)
    x = torch.randn(3, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x)[0], x)
    assert torch.autograd.gradgradcheck(
        lambda x, *_: step(x[1], step(x[0])), (x, *step.parameters())
    )


@each_cell
def test_autocast_keeps_the_state_in_float32(cell):
    layer, x = fastrnn.Recurrent(cell, 40, 48), torch.randn(9, 8, 40)
    with torch.autocast("cpu"), CPU.serves():
        results = floats(layer(x))
    assert {t.dtype for t in results} == {torch.float32}
    assert_all_close(results, floats(layer(x)), 1.5e-2)


@pytest.mark.parametrize("cell", [slstm, indrnn], ids=lambda cell: cell.name)
def test_compile_and_export(cell):
    layer, x, mask = stack(cell), torch.randn(4, 3, 5), torch.rand(4, 3) < 0.7

    def masked(module, x):
        return module(x, mask=mask)

    expected = trace(layer, (x,), masked)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    steps = {0: torch.export.Dim.AUTO}
    program = torch.export.export(
        layer, (x[:3],), {"mask": mask[:3]}, dynamic_shapes=(steps, steps)
    )
    torch.export.save(program, file := io.BytesIO())
    with CPU.serves():
        assert_all_close(trace(compiled, (x,), masked), expected)
        results = floats(masked(torch.export.load(file).module(), x))
    assert_all_close(results, expected[: len(results)])


def test_a_pickle_needs_no_source_and_other_formats_refuse():
    scale = 0.5
    layer = stack(fastrnn.cell(gates=1)(lambda x, r, state, v: torch.sin(x[0] + scale * r[0])))
    x = torch.randn(4, 3, 5)
    for other in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert_all_close(trace(other, (x,), call), trace(layer, (x,), call), 0)
    assert repr(layer) == "Recurrent(lambda, 5, 6, num_layers=2, bidirectional=True, heads=2)"
    assert fastrnn.explain(layer, x).backends == {"cpu"}
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(layer))(x), layer(x))
    for convert in (torch.jit.script, lambda m: torch.jit.trace(m, x)):
        with pytest.raises(RuntimeError, match="torch.export"):
            convert(layer)


def test_stored_cells_load_in_a_new_process_that_has_no_compiler():
    run_alone(
        f"""
        stored = torch.load("{ROOT}/tests/stored/cells-v1.pt", weights_only=False)
        exported = torch.export.load("{ROOT}/tests/stored/cells-v1.pt2").module()
        for model in (exported, stored["model"], stored["frozen"]):
            torch.testing.assert_close(model(stored["x"]), stored["result"])
        for layer in stored["library"]:
            layer.reset_parameters()
        """,
        PATH="",
    )


@each_cell
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.int8, 3e-2)])
@pytest.mark.parametrize("options", [{}, {"layer_norm": True}])
def test_freeze(cell, dtype, error, options):
    x, mask = torch.randn(3, 3, 20), torch.rand(3, 3) < 0.7
    heads = 2 if cell.sizes.recurrent_gates else 1
    model = nn.ModuleList(
        [
            fastrnn.Recurrent(cell, 20, 38, bidirectional=True, heads=heads, **options),
            fastrnn.RecurrentCell(cell, 20, 38),
        ]
    )

    def results(layer, step):
        return floats([layer(x, layer(x)[1]), layer(x, mask=mask), step(x[0], step(x[1]))])

    expected = results(*model)
    frozen = pickle.loads(pickle.dumps(fastrnn.freeze(model, dtype)))
    assert not sum(p.numel() for p in frozen.parameters())
    with CPU.serves():
        assert_all_close(results(*frozen), expected, error * (1 + 2 * len(options)))


def test_a_frozen_state_dict_is_of_one_cell():
    ours, other = (fastrnn.freeze(fastrnn.Recurrent(c, 5, 6)) for c in (lstm, slstm))
    with pytest.raises(RuntimeError, match="another layer"):
        ours.load_state_dict(other.state_dict())


def test_padding_reaches_no_second_derivative():
    cell = fastrnn.cell(gates=2, vectors=1)(
        lambda x, r, state, v: v[0] * x[0] / (x[0] ** 2 + x[1] ** 2).sqrt() + r[0]
    )
    layer, x = fastrnn.Recurrent(cell, 3, 4, bias=False, proj_size=2), torch.randn(5, 2, 3)

    def penalty(layer, x):
        grads = torch.autograd.grad(
            layer(x, lengths=[5, 2])[0].sum(), list(layer.parameters()), create_graph=True
        )
        return sum(grad.square().sum() for grad in grads)

    assert all(t.isfinite().all() for t in trace(layer, (x,), penalty))


def test_definitions_pickle_and_an_init_may_replace_what_it_gets():
    def init(parameters):
        parameters["vectors"] = torch.tensor(2.0)
        parameters["bias_ih"][1].fill_(1)

    assert pickle.loads(pickle.dumps(slstm)) is slstm
    cell = fastrnn.cell(gates=4, states=2, vectors=3, init=init)(peephole_lstm.step)
    assert fastrnn.Recurrent(cell, 2, 3, bias=False).vectors_l0.eq(2).all()
    with pytest.raises(ValueError, match="no W_hh"):
        fastrnn.Recurrent(indrnn, 2, 3, weight_dropout=0.5)(torch.ones(1, 2))


def test_a_cell_brings_its_own_start():
    layer = stack(indrnn)
    with torch.device("meta"):
        empty = stack(slstm)
    empty.to_empty(device="cpu").reset_parameters()
    assert layer.vectors_l1_reverse.min() >= 0 and not hasattr(layer, "weight_hh_l0")
    assert empty.bias_ih_l1[6:12].tolist() == torch.linspace(3, 6, 6).tolist()
    assert empty.weight_hh_l0.shape == (24, 3) and stack(peephole_lstm).vectors_l0.shape == (3, 6)
