import numpy as np
import pytest
import torch

from fastrnn.models import BSLA
from tests.support.text import random_tokens, tiny_encoder

CPU = torch.device("cpu")
ENCODERS = {
    "bert": {},
    "roberta": {},
    "albert": {"embedding_size": 8},
    "distilbert": {"hidden_dim": 16},
    "electra": {"embedding_size": 8},
}


def outputs_and_gradients(model, batch):
    logits, weights = model.score(*batch)
    return logits, weights, torch.autograd.grad(logits.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("bucketed", [False, True])
@pytest.mark.parametrize("kind", ENCODERS)
def test_packed_equals_padded(kind, bucketed):
    model = BSLA(tiny_encoder(kind, **ENCODERS[kind])).double().eval()
    batch = random_tokens(9)[0].batch(np.arange(9), model, CPU, bucketed=bucketed)
    assert batch.packing is not None
    packed = outputs_and_gradients(model, batch)
    model.encoder.packs = False
    torch.testing.assert_close(packed, outputs_and_gradients(model, batch[:2]))


def test_an_encoder_that_takes_no_block_mask_is_padded():
    model = BSLA(tiny_encoder("convbert", embedding_size=16))
    batch = random_tokens(3)[0].batch(np.arange(3), model, CPU)
    assert batch.packing is None
    assert model(*batch).isfinite().all()


def test_an_encoder_that_mixes_neighbours_is_padded():
    def leaky(amount):
        encoder = tiny_encoder()
        encoder.register_buffer("leak", torch.tensor(amount))
        encoder.embeddings.register_forward_hook(lambda _, __, x: x + encoder.leak * x.roll(1, 1))
        return BSLA(encoder)

    model, trained = leaky(0.0), leaky(0.01)
    assert model.encoder.packs
    assert not trained.encoder.packs
    model.load_state_dict(trained.state_dict())
    assert not model.encoder.packs


@pytest.mark.parametrize("aligned", [False, True])
def test_a_score_depends_on_neither_padding_nor_neighbours(aligned):
    model = BSLA(tiny_encoder(), 5, aligned=aligned).double().eval()
    tokens, _ = random_tokens(6)
    together = model(*tokens.batch(np.arange(6), model, CPU)[:2])
    alone = [model(*tokens.batch(np.array([i]), model, CPU)) for i in range(6)]
    torch.testing.assert_close(together, torch.cat(alone))


def test_rejects_an_odd_number_of_sentences():
    with pytest.raises(ValueError, match=r"2 \* pairs"):
        BSLA(tiny_encoder())(torch.ones(3, 4, dtype=torch.long), torch.tensor([4, 4, 4]))
