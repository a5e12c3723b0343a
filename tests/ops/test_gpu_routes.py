"""What a user of a GPU gets by default, on a pretend card."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fastrnn
from fastrnn.ops import log
from tests.support.kernels import TOLERANCE
from tests.support.modules import (
    INPUT,
    any_module,
    assert_all_close,
    call,
    each_kind,
    each_module,
    floats,
    loss_of,
    sample,
    state_for,
    trace,
    with_stock,
)
from tests.support.targets import CPU

TF32 = TOLERANCE[torch.float16]  # cuDNN's switch is on by default
OLD = {"architecture": 75}  # the quickest way to a card on which none of our kernels may run


def served(module, inputs, use=call):
    """Return the back ends of both passes, and the results and gradients."""
    with log.record() as choices:
        results = trace(module, inputs, use)
    return {choice.backend for choice in choices}, results


def exact(module, inputs, use=call):
    with fastrnn.backend("reference"):
        return trace(copy.deepcopy(module).double(), inputs, use)


def check(module, inputs, backend, use=call, tolerance=TF32):
    backends, results = served(module, inputs, use)
    assert backends == {backend}
    assert_all_close(results, exact(module, inputs, use), tolerance)


def seeded(module, x, **keywords):
    torch.manual_seed(1)
    return module(x, **keywords)


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
def test_each_card_from_the_module_to_the_launch(pretend, architecture):
    card = pretend(architecture=architecture, cuda="host")
    layer = fastrnn.LSTM(INPUT, 6, 2, batch_first=True, bidirectional=True)
    backend = "torch" if architecture == 75 else "cuda"
    check(layer, (sample("LSTM"),), backend, lambda m, x: m(x, lengths=[2, 0, 1]))
    assert card.children == (backend == "cuda") == bool(card.events("launch", in_child=False))


@pytest.mark.parametrize("kind", ["GRUCell", "pooling", "head"])
@pytest.mark.parametrize("back_end", [{"cuda": "host"}, {"cuda": None, "triton": "interpret"}])
def test_cells_pooling_and_the_head_go_the_same_way(pretend, kind, back_end):
    card = pretend(**back_end)
    check(any_module(kind, CPU)[0], (sample(kind),), "cuda" if card.cuda else "triton")
    assert card.children == 1


@each_module
def test_torch_is_the_default(pretend, kind):
    pretend(**OLD)
    check(any_module(kind, CPU)[0], (sample(kind),), "torch", tolerance=TOLERANCE[torch.float32])


@pytest.mark.parametrize(("ours", "backend"), [(0.85, "cuda"), (0.95, "torch")])
def test_ours_must_be_a_tenth_faster(pretend, ours, backend):
    pretend(ours=ours, batches=(1, 4))
    (choice,) = fastrnn.explain(fastrnn.GRU(INPUT, 8), sample("GRU"))
    assert choice.backend == backend and "torch 1 ms" in choice.reason


def test_between_two_rungs_ours_must_have_won_at_both(pretend):
    pretend(slower_from=64, batches=(4, 16, 64))
    layer, expected = fastrnn.GRU(INPUT, 8), {1: "cuda", 16: "cuda", 17: "torch", 500: "torch"}
    assert {n: fastrnn.explain(layer, sample("GRU", 3, n))[0].backend for n in expected} == expected


def test_selective_checkpointing(pretend):
    def policy(context, op, *args, **keywords):
        return CheckpointPolicy.PREFER_RECOMPUTE if op.is_view else CheckpointPolicy.MUST_SAVE

    def use(module, x):
        def region(x):
            return module(x.sin())[0].cos() @ x.new_ones(6, 2)

        contexts = partial(create_selective_checkpoint_contexts, policy, True)
        return checkpoint(region, x, use_reentrant=False, context_fn=contexts)

    pretend(cuda="host")
    layer, x = fastrnn.GRU(INPUT, 6), sample("GRU")
    backends, results = served(layer, (x,), use)  # the first call, with an empty cache
    assert backends == {"cuda"}
    expected = exact(layer, (x,), lambda m, x: m(x.sin())[0].cos() @ x.new_ones(6, 2))
    assert_all_close(results, expected, TF32)


@pytest.mark.parametrize("use", ["dropout", "weight_dropout", "bf16", "lengths", "deterministic"])
def test_without_our_kernels_torchs_layer_serves_and_no_loop(pretend, use):
    card = pretend(cuda=None)
    rates = {use: 0.4} if "dropout" in use else {}
    layer, x = fastrnn.LSTM(INPUT, 6, 2, bidirectional=True, **rates), sample("LSTM", 4, 3)

    def run(module, x):
        with torch.autocast("cpu", enabled=use == "bf16" and x.dtype == torch.float32):
            return seeded(module, x, lengths=card.lengths([4, 0, 2]) if use == "lengths" else None)

    torch.use_deterministic_algorithms(use == "deterministic")
    try:
        check(
            layer, (x,), "torch", run, TOLERANCE[torch.bfloat16 if use == "bf16" else torch.float32]
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert card.syncs == (use == "lengths")


def test_deterministic_mode_starts_no_child_for_what_torch_has(pretend):
    card = pretend(batches=(4,))
    torch.use_deterministic_algorithms(True)
    try:
        assert fastrnn.explain(fastrnn.GRU(INPUT, 8), sample("GRU")).backends == {"torch"}
        assert card.children == 0
        with_option = fastrnn.GRU(INPUT, 8, zoneout=0.1)
        assert fastrnn.explain(with_option, sample("GRU"))[0].kernel == "block"
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_loop_is_only_for_an_option_that_torch_lacks_and_it_warns(pretend):
    pretend(**OLD)
    layer = fastrnn.GRU(INPUT, 8, layer_norm=True)
    with pytest.warns(RuntimeWarning, match="slow loop: torch has no layer_norm"):
        check(layer, (sample("GRU"),), "reference")


def test_an_option_runs_on_our_kernel_however_slow(pretend):
    pretend(cuda="host", ours=50)
    check(fastrnn.LSTM(INPUT, 8, layer_norm=True, zoneout=0.3).eval(), (sample("LSTM"),), "cuda")


@each_kind
def test_states_of_any_layout_on_torchs_route(pretend, kind):
    def use(module, x, hx):
        wide = [t.expand(*t.shape[:-2], 2, -1) for t in floats(hx)]
        return module(x, tuple(wide) if len(wide) == 2 else wide[0])

    pretend(**OLD)
    ours = with_stock(kind, CPU)[0]
    check(ours, (sample(kind), state_for(ours, 1)), "torch", use)


@each_kind
def test_a_later_call_on_torchs_route_goes_straight_to_torchs_forward(pretend, monkeypatch, kind):
    pretend(**OLD)
    shape = {} if "Cell" in kind else {"num_layers": 2, "batch_first": True, "bidirectional": True}
    ours = with_stock(kind, CPU, **shape)[0]
    x = sample(kind, 2, 2)
    with torch.no_grad():
        first = floats(ours(x))
        monkeypatch.delattr(fastrnn.functional, "recurrent")
        monkeypatch.delattr(fastrnn.functional, "recurrent_step")
        assert_all_close(floats(ours(x)), first)
        with fastrnn.backend("reference"), pytest.raises(AttributeError):
            ours(x)


def test_packed_input_and_its_checks_on_torchs_route(pretend):
    pretend(**OLD)
    layer, x = fastrnn.LSTM(INPUT, 6, 2, proj_size=3, dropout=0.5).eval(), sample("LSTM", 4, 3)
    packed = pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)
    check(layer, (packed, state_for(layer, 3)), "torch")
    with pytest.raises(RuntimeError, match="batch_sizes"):
        layer(packed._replace(batch_sizes=packed.batch_sizes + 1))
    with pytest.raises(ValueError, match="lengths"):
        layer(x, lengths=[1, 5, 2])


def test_device_lengths_out_of_range_spoil_only_their_rows_on_torchs_route(pretend):
    card = pretend(**OLD)
    layer, x = fastrnn.GRU(INPUT, 6), sample("GRU", 4, 3)
    out, h = layer(x, lengths=card.lengths([9, 2, -1]))
    assert out[:, ::2].isnan().all() and h[:, ::2].isnan().all()
    torch.testing.assert_close(out[:2, 1], layer(x[:2, 1])[0])


def test_a_layer_that_is_cut_from_its_stack_always_brings_biases(pretend):
    """Without them, cuDNN takes the next layer's weights in the module's buffer for biases."""
    card = pretend(**OLD)
    check(fastrnn.GRU(INPUT, 6, 2, bias=False, dropout=0.3), (sample("GRU"),), "torch", seeded)
    assert card.events("cudnn") == [[True, 1]] * 2


def test_a_missing_bias_on_torchs_route(pretend):
    pretend(**OLD)
    layer, x = fastrnn.GRU(INPUT, 6), sample("GRU")
    weights = [[fastrnn.functional.Weights(*layer.all_weights[0][:3])]]
    out = fastrnn.functional.recurrent("gru", x, None, weights)[0]
    layer.bias_hh_l0.data.zero_()
    torch.testing.assert_close(out, layer(x)[0])


def test_a_decision_lasts_through_graph_capture(pretend):
    card = pretend(slower_from=16, batches=(4, 16))
    layer, inputs = fastrnn.GRU(INPUT, 8), [sample("GRU", 3, batch) for batch in (4, 16)]
    before = [fastrnn.explain(layer, x)[0] for x in inputs]
    card.capturing = True
    assert [fastrnn.explain(layer, x)[0] for x in inputs] == before
    assert [choice.backend for choice in before] == ["cuda", "torch"]


def test_lengths_in_a_captured_graph_never_come_to_the_host(pretend):
    card = pretend(ours=2, batches=(4,))
    layer, x, lengths = fastrnn.GRU(INPUT, 8), sample("GRU"), card.lengths([3, 1])
    assert fastrnn.explain(layer, x, lengths=lengths).backends == {"torch"}
    card.capturing = True
    assert fastrnn.explain(layer, x, lengths=lengths).backends == {"cuda"}
    assert card.children == 1


def test_a_checkpoint_of_layers_on_torchs_route_runs_twice(pretend):
    pretend(**OLD)
    model, runs = nn.ModuleList(fastrnn.GRU(INPUT, INPUT) for _ in range(4)), []

    def region(model, x):
        runs.append(1)
        for layer in model:
            x = layer(x)[0]
        return x

    x = sample("GRU")
    backends, results = served(model, (x,), partial(checkpoint, region, use_reentrant=False))
    assert (backends, len(runs)) == ({"torch"}, 2)
    assert_all_close(results, exact(model, (x,), region))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_masks_again(pretend, reentrant):
    def use(module, x):
        return seeded(module, x, lengths=[3, 1])[0]

    pretend(**OLD)
    layer, x = fastrnn.LSTM(INPUT, 6, 3, dropout=0.4), sample("LSTM")
    again = trace(layer, (x,), partial(checkpoint, use, use_reentrant=reentrant))
    assert_all_close(again, trace(layer, (x,), use))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("block", ["around forward", "inside", "around backward"])
def test_a_recomputation_takes_the_route_of_its_forward_pass(block, reentrant):
    first, second = fastrnn.GRU(INPUT, INPUT), fastrnn.GRU(INPUT, 4)

    def forced_if(place, function):
        return fastrnn.backend("reference")(function) if block == place else function

    def region(x):
        return forced_if("inside", second)(first(x)[0])[0]

    x = sample("GRU").requires_grad_()
    with log.record() as choices:
        out = forced_if("around forward", checkpoint)(region, x, use_reentrant=reentrant)
        with ThreadPoolExecutor(1) as autograds_thread:
            autograds_thread.submit(forced_if("around backward", out.sum().backward)).result()
    routes = [choice.backend for choice in choices if choice.op == "recurrence_forward"]
    assert (
        routes[2:] == routes[:2]
        and routes.count("reference")
        == 2 * ({"around forward": 2, "inside": 1, "around backward": 0}[block])
    )


def test_a_block_holds_beside_other_hooks_and_nested_checkpoints():
    layer, x = fastrnn.GRU(INPUT, 4), sample("GRU").requires_grad_()
    inner = partial(checkpoint, lambda x: layer(x)[0], use_reentrant=False)
    with log.record() as choices:
        with torch.autograd.graph.save_on_cpu(), fastrnn.backend("reference"):
            first = inner(x)
        second = checkpoint(fastrnn.backend("reference")(inner), x, use_reentrant=False)
        (first + second).sum().backward()
    assert {choice.backend for choice in choices} == {"reference"}


def test_a_block_does_not_reach_another_threads_checkpoints():
    layer, x = fastrnn.GRU(INPUT, 4), sample("GRU").requires_grad_()

    def step():
        with log.record() as choices:
            checkpoint(lambda x: layer(x)[0], x, use_reentrant=False).sum().backward()
        return {choice.backend for choice in choices}

    for work, expected in ((fastrnn.backend("reference")(step), "reference"), (step, "cpu")):
        with ThreadPoolExecutor(1) as pool:  # each thread numbers its nodes from zero
            assert pool.submit(work).result() == {expected}


def test_fp16_accumulation_does_not_reach_our_gemms(pretend, monkeypatch):
    def refuse(*args, **keywords):
        raise RuntimeError("float output is not supported with allow_fp16_accumulation")

    def use(module, x):
        with torch.autocast("cpu", torch.float16, enabled=x.dtype == torch.float32):
            return module(x)

    pretend(cuda="host")
    layer, x = fastrnn.GRU(INPUT, 6), sample("GRU")
    expected = exact(layer, (x,))
    monkeypatch.setattr(torch, "mm", refuse)
    monkeypatch.setattr(torch.Tensor, "addmm_", refuse, raising=False)
    backends, results = served(layer, (x,), use)
    assert backends == {"cuda"}
    assert_all_close(results, expected, TF32)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["LSTM", "GRUCell", "pooling", "head"])
def test_a_results_dtype_does_not_depend_on_the_route(pretend, monkeypatch, kind, dtype, weights):
    pretend()
    monkeypatch.setenv("FASTRNN_CHECK", "0")
    module, x, found = any_module(kind, CPU)[0].to(weights), sample(kind), {}
    for route in ("cuda", "torch", "reference"):
        monkeypatch.setattr(fastrnn.ops.forcing.thread, "name", route)
        with torch.autocast("cpu", dtype):
            found[route] = [t.dtype for t in floats(module(x))]
    assert found["cuda"] == found["torch"] == found["reference"]


def test_one_forward_pass_on_another_route_leaves_later_backward_passes_alone(pretend):
    pretend(cuda="host")
    layer, small, large = fastrnn.GRU(INPUT, 6), sample("GRU"), sample("GRU", 3, 9)
    check(layer, (large,), "torch")  # past the ladder
    check(layer, (small,), "cuda")


@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_a_kernel_that_fails_in_the_users_process_is_dropped(pretend, failing):
    card = pretend(cuda="host")
    layer, x = fastrnn.GRU(INPUT, 6), sample("GRU")
    assert fastrnn.explain(layer, x)[0].kernel == "block"

    def use(module, x):
        result = module(x)
        card.faulty["block"] = "raise"
        return result

    if failing == "forward":
        card.faulty["block"] = "raise"
    with pytest.warns(RuntimeWarning, match="dropped cuda/block"):
        results = trace(layer, (x,), use)
    assert_all_close(results, exact(layer, (x,)), TF32)
    assert fastrnn.explain(layer, x)[0].kernel == "grid"
    assert not card.stored[0]["faults"]


@pytest.mark.parametrize("failing", ["forward", "backward"])
@pytest.mark.parametrize("how", ["export", "compile"])
@pytest.mark.filterwarnings("ignore:fastrnn dropped")
def test_kernels_that_fail_inside_an_operator_are_dropped(pretend, how, failing):
    torch.compiler.reset()
    layer, x = fastrnn.GRU(INPUT, 6), sample("GRU")
    module = torch.export.export(layer, (x,)).module() if how == "export" else layer
    run = call if how == "export" else torch.compile(call, backend="aot_eager", fullgraph=True)
    card, broken = pretend(cuda="host"), dict.fromkeys(["block", "grid", "step"], "raise")

    def use(module, x):
        card.faulty = broken if failing == "forward" else {}
        result = run(module, x)
        card.faulty = broken
        return result

    with torch._dynamo.config.patch(allow_rnn=True):
        backends, results = served(module, (x,), use)
    assert "torch" in backends
    assert_all_close(results, exact(layer, (x,)), TF32)


def test_a_cell_that_torch_lacks_never_goes_to_torchs_route(pretend):
    layer, x = fastrnn.Recurrent(fastrnn.cells.ligru, INPUT, 6), sample("RNN")
    expected = layer(x)[0]
    pretend(**OLD)
    with pytest.warns(RuntimeWarning, match="torch has no cell ligru"):
        torch.testing.assert_close(layer(x)[0], expected)


@pytest.mark.parametrize(
    ("name", "dtype"), [("slstm", torch.float32), ("indrnn", torch.float16), ("ligru", torch.half)]
)
def test_a_users_cell_is_checked_and_then_runs_on_triton(pretend, name, dtype):
    card = pretend(cuda="host", triton="interpret", batches=(2,))
    layer = fastrnn.Recurrent(getattr(fastrnn.cells, name), INPUT, 6, dtype=dtype)
    check(layer, (sample("RNN"),), "triton")
    assert card.children == 1


def penalty(module, x):
    (slope,) = torch.autograd.grad(loss_of(seeded(module, x)), x, create_graph=True)
    return slope.square().sum()


@pytest.mark.parametrize("dropout", [0, 0.4])
@pytest.mark.parametrize("use", [call, penalty])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_backward_passes_that_cudnn_lacks(pretend, training, use, dropout):
    pretend(**OLD)
    layer = fastrnn.LSTM(INPUT, 6, 2, bidirectional=True, dropout=dropout).train(training)
    x, use = sample("LSTM"), seeded if use is call else use
    assert_all_close(trace(layer, (x,), use), exact(layer, (x,), use))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["cuda", "torch"])
def test_compile(pretend, backend, dynamic, fullgraph):
    torch.compiler.reset()
    card = pretend(**({"cuda": "host"} if backend == "cuda" else OLD))
    layer, x, lengths = fastrnn.GRU(INPUT, 6), sample("GRU"), card.lengths([3, 1])

    def use(module, x):
        return module(x.sin(), lengths=lengths)

    compiled = torch.compile(use, backend="aot_eager", fullgraph=fullgraph, dynamic=dynamic)
    with torch._dynamo.config.patch(allow_rnn=True), log.record() as choices:
        results = trace(layer, (x,), compiled)
    assert {choice.backend for choice in choices} == {backend} and card.children <= 1
    assert [choice.op for choice in choices].count("recurrence_forward") == 1
    assert_all_close(results, exact(layer, (x,), use), TF32)


@pytest.mark.parametrize("kind", ["LSTMCell", "pooling", "head"])
def test_the_compiler_is_given_torchs_pointwise_operators(pretend, kind):
    torch.compiler.reset()
    card = pretend()
    module, x = any_module(kind, CPU)[0], sample(kind)
    results = trace(module, (x,), torch.compile(call, backend="aot_eager", fullgraph=True))
    assert_all_close(results, exact(module, (x,)))
    assert not card.children and not card.events("launch")


@pytest.mark.parametrize("kind", ["LSTM", "GRUCell", "pooling", "head"])
def test_an_exported_program_chooses_when_it_runs(pretend, kind):
    module, x = any_module(kind, CPU)[0], sample(kind)
    program, expected = torch.export.export(module, (x,)).module(), exact(module, (x,))
    pretend(**OLD)
    backends, results = served(program, (x,))
    assert backends == {"torch"}
    assert_all_close(results, expected)


def test_an_operators_backward_pass_never_reads_what_torch_left_unsaved(pretend):
    layer, x = fastrnn.GRU(INPUT, 6), sample("GRU")
    program, expected = torch.export.export(layer, (x,)).module(), exact(layer, (x,))
    pretend(cuda="host")

    def use(module, x):
        torch.use_deterministic_algorithms(True)
        try:
            return module(x)
        finally:
            torch.use_deterministic_algorithms(False)

    backends, results = served(program, (x,), use)
    assert backends == {"torch", "cuda"}
    assert_all_close(results, expected, TF32)


def python_calls(work):
    """Count the calls of Python functions, but for the pretend card's own."""
    count = 0

    def profile(frame, event, _):
        nonlocal count
        while event == "call" and frame and "support" not in frame.f_code.co_filename:
            frame = frame.f_back
        count += event == "call" and frame is None

    work()
    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def warm_calls(layer):
    x = sample("LSTM").requires_grad_()
    leaves = [x, *layer.parameters()]

    def infer():
        with torch.no_grad():
            layer(x)

    return python_calls(infer), python_calls(lambda: torch.autograd.grad(layer(x)[0].sum(), leaves))


@pytest.mark.parametrize("route", ["cpu", "torch", "cuda"])
def test_a_warm_call_makes_at_most_twice_torchs_python_calls(pretend, route):
    theirs, layer = warm_calls(nn.LSTM(INPUT, 8)), fastrnn.LSTM(INPUT, 8)
    if route != "cpu":
        pretend(batches=(4,), ours=0.5 if route == "cuda" else 2)
    assert fastrnn.explain(layer, sample("LSTM")).backends == {route}
    ours = warm_calls(layer)
    assert ours[0] <= 2 * theirs[0] and ours[1] <= 2 * theirs[1]
