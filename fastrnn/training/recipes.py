"""How each `--model` is made: afresh for training, and again from a run folder."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from fastrnn.errors import InputError
from fastrnn.models import BSLA, PairModel
from fastrnn.training.pairs import Pairs
from fastrnn.training.settings import Settings


class Recipe(NamedTuple):
    """The `assets` folder holds what `rebuild` needs besides the settings, weights apart."""

    create: Callable[[Settings, Pairs], tuple[PairModel, Tokenizer]]
    save: Callable[[PairModel, Tokenizer, Path], None]
    rebuild: Callable[[Settings, Path], tuple[PairModel, Tokenizer]]


def recipe(name: str) -> Recipe:
    if name not in _RECIPES:
        raise InputError(f"--model must be {' or '.join(_RECIPES)}, not {name!r}")
    return _RECIPES[name]


def _bsla(encoder: PreTrainedModel, settings: Settings) -> BSLA:
    aligned = settings.head == "aligned"
    return BSLA(encoder, settings.hidden_size, aligned=aligned, max_length=settings.max_length)


def _create_bsla(settings: Settings, pairs: Pairs) -> tuple[PairModel, Tokenizer]:
    name = settings.encoder
    if not name:
        raise InputError("give --encoder, such as google-bert/bert-base-uncased, or a folder")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise InputError(f"cannot load the encoder {name!r}: no such folder")
    try:
        encoder, loading = AutoModel.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, its HTTP client and each file format raise their own
        raise InputError(f"cannot load the encoder {name!r}: {_first_line(error)}") from error
    if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
        raise InputError(f"the encoder {name!r} lacks {len(missing)} weights, such as {missing[0]}")
    # Without tokenizer files, transformers makes one that knows only its special tokens.
    if not len(tokenizer.all_special_ids) < len(tokenizer) <= encoder.config.vocab_size:
        raise InputError(f"the encoder {name!r} has no tokenizer that fits its vocabulary")
    try:
        return _bsla(encoder, settings), tokenizer
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"the encoder {name!r} cannot encode --max-length {settings.max_length} tokens: "
            + _first_line(error)
        ) from error


def _save_bsla(model: PairModel, tokenizer: Tokenizer, assets: Path) -> None:
    assert isinstance(model, BSLA)
    model.encoder.model.config.save_pretrained(assets)
    tokenizer.save_pretrained(assets)


def _rebuild_bsla(settings: Settings, assets: Path) -> tuple[PairModel, Tokenizer]:
    config = AutoConfig.from_pretrained(assets, local_files_only=True, trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(
        assets, local_files_only=True, trust_remote_code=False
    )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("the tokenizer's vocabulary is missing")
    encoder = AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
    return _bsla(encoder, settings), tokenizer


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


_RECIPES = {"bsla": Recipe(_create_bsla, _save_bsla, _rebuild_bsla)}
