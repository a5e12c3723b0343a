"""What users stored with 0.2.0 loads, with the same results. Never regenerate `layers-v1`."""

from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastrnn  # noqa: F401  (exported programs need its operators)

FOLDER = Path(__file__).with_name("layers-v1")
CALLS = torch.load(FOLDER / "calls.pt")


def assert_same_results(module, name):
    call, parameters = CALLS[name], dict(module.named_parameters())
    results = tree_leaves(module(*call["args"], **call["kwargs"]))
    loss = sum(result.square().sum() for result in results)
    gradients = torch.autograd.grad(loss, list(parameters.values()))
    torch.testing.assert_close(results, call["results"])
    torch.testing.assert_close(dict(zip(parameters, gradients, strict=True)), call["gradients"])


@pytest.mark.parametrize("name", CALLS)
def test_pickled_layers_and_state_dicts(name):
    module = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    assert repr(module) == CALLS[name]["repr"]
    assert_same_results(module, name)
    module.reset_parameters()
    module.load_state_dict(CALLS[name]["state_dict"])
    assert_same_results(module, name)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="they were exported with torch 2.13")
@pytest.mark.parametrize(
    "name", ["lstm", "lstm-options", "gru-cho", "lstm-cell", "pooling", "head"]
)
def test_exported_programs(name):
    assert_same_results(torch.export.load(FOLDER / f"{name}.pt2").module(), name)


@pytest.mark.parametrize("line", (FOLDER / "schemas.txt").read_text().splitlines(), ids=len)
def test_operators_gain_only_arguments_with_defaults(line):
    stored = torch._C.parse_schema(line)
    operator = getattr(torch.ops.fastrnn, stored.name.removeprefix("fastrnn::"))
    assert operator.default._schema.is_backward_compatible_with(stored)
