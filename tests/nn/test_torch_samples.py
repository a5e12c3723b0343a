"""PyTorch's own sample and error inputs for its recurrent modules, run against ours."""

import pytest
import torch

import fastrnn
from tests.support.modules import CELLS, LAYERS, compare
from tests.support.targets import each_target

with torch.backends.__allow_nonbracketed_mutation():  # or the import freezes torch's switches
    from torch.testing._internal.common_modules import ModuleErrorEnum, module_db

INFOS = {i.module_cls.__name__: i for i in module_db if i.module_cls.__name__ in LAYERS + CELLS}
SETTINGS = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}


@each_target
@pytest.mark.parametrize("kind", INFOS)
def test_samples(target, kind):
    info = INFOS[kind]
    samples = info.module_inputs_func(info, **SETTINGS)
    for sample in samples[:: 1 + len(samples) // 4 if target.interpreted else 1]:
        made, given = sample.constructor_input, sample.forward_input
        ours = getattr(fastrnn, kind)(*made.args, **made.kwargs).to(target.device)
        stock = info.module_cls(*made.args, **made.kwargs).double()
        stock.load_state_dict(ours.state_dict())
        compare(target, ours, stock, *given.args, *given.kwargs.values())


@pytest.mark.parametrize("kind", [k for k, i in INFOS.items() if i.module_error_inputs_func])
def test_errors(kind):
    info = INFOS[kind]
    for error in info.module_error_inputs_func(info, **SETTINGS):
        made, given = (
            error.module_error_input.constructor_input,
            error.module_error_input.forward_input,
        )
        with pytest.raises(error.error_type, match=error.error_regex):
            module = getattr(fastrnn, kind)(*made.args, **made.kwargs)
            if error.error_on == ModuleErrorEnum.FORWARD_ERROR:
                module(*given.args, **given.kwargs)
