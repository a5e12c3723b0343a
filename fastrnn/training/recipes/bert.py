"""Make, save and rebuild a model that stands on a pretrained encoder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from fastrnn.errors import InputError
from fastrnn.models.siamese import Siamese
from fastrnn.training.data.pairs import Pairs
from fastrnn.training.settings import Settings


@dataclass(frozen=True)
class BertRecipe:
    build: Callable[[PreTrainedModel, Settings], Siamese]

    def create(self, settings: Settings, pairs: Pairs) -> tuple[Siamese, Tokenizer]:
        name = settings.encoder
        encoder, tokenizer = _load(name)
        try:
            return self.build(encoder, settings), tokenizer
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"the encoder {name!r} cannot encode --max-length {settings.max_length} tokens: "
                + _first_line(error)
            ) from error

    def save(self, model: Siamese, tokenizer: Tokenizer, assets: Path) -> None:
        assert model.encoder is not None
        model.encoder.model.config.save_pretrained(assets)
        tokenizer.save_pretrained(assets)

    def rebuild(self, settings: Settings, assets: Path) -> tuple[Siamese, Tokenizer]:
        config = AutoConfig.from_pretrained(assets, local_files_only=True, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(
            assets, local_files_only=True, trust_remote_code=False
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("the tokenizer's vocabulary is missing")
        encoder = AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
        return self.build(encoder, settings), tokenizer


def _load(name: str | None) -> tuple[PreTrainedModel, Tokenizer]:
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
    return encoder, tokenizer


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
