import pytest
from transformers import BertTokenizer

from fastrnn.training import Settings, train
from tests.support.text import NO_DROPOUT, SPECIAL, WORDS, tiny_encoder, toy_pairs


def save_encoder(path, **changes):
    tiny_encoder(**changes).save_pretrained(path)
    BertTokenizer(vocab={word: i for i, word in enumerate(SPECIAL + WORDS)}).save_pretrained(path)
    return str(path)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def encoder_without_dropout(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"), **NO_DROPOUT)


@pytest.fixture(scope="session")
def settings(encoder):
    return Settings(encoder=encoder, epochs=2, batch_size=8, precision="fp32")


@pytest.fixture(scope="session")
def run(encoder, tmp_path_factory):
    """A finished run that has learnt the toy task. Copy it before changing it."""
    out = tmp_path_factory.mktemp("run")
    rates = {"encoder_lr": 5e-3, "lr": 5e-3}
    settings = Settings(encoder=encoder, epochs=3, batch_size=16, precision="fp32", **rates)
    train(toy_pairs(400), out, settings, dev=toy_pairs(60, seed=1))
    return out
