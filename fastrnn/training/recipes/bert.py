"""Make, save and rebuild a model that stands on a pretrained encoder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from fastrnn.errors import InputError
from fastrnn.models.siamese import Siamese
from fastrnn.training.data.pairs import Pairs
from fastrnn.training.settings import MAX_LENGTH, Settings


@dataclass(frozen=True)
class BertRecipe:
    construct: Callable[[PreTrainedModel, Settings], Siamese]

    required = "config.json", "tokenizer_config.json"

    def create(self, settings: Settings, pairs: Pairs) -> tuple[PreTrainedModel, Tokenizer]:
        return _with_limit(*_load(settings.encoder))

    def build(self, encoder: PreTrainedModel, settings: Settings) -> Siamese:
        try:
            return self.construct(encoder, settings)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"the encoder {settings.encoder!r} cannot encode --max-length "
                f"{settings.max_length} tokens: {_first_line(error)}"
            ) from error

    def save(self, model: Siamese, tokenizer: Tokenizer, assets: Path) -> None:
        assert model.encoder is not None
        model.encoder.model.config.save_pretrained(assets)
        tokenizer.save_pretrained(assets)

    def restore(self, assets: Path) -> tuple[PreTrainedModel, Tokenizer]:
        config = AutoConfig.from_pretrained(assets, local_files_only=True, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(
            assets, local_files_only=True, trust_remote_code=False
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("the tokenizer's vocabulary is missing")
        encoder = AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
        return _with_limit(encoder, tokenizer)

    def carry_over(self, model: Siamese, tokenizer: Tokenizer, pairs: Pairs) -> tuple[Any, Any]:
        assert model.encoder is not None
        return model.encoder.model, tokenizer


def _with_limit(encoder: Any, tokenizer: Any) -> tuple[PreTrainedModel, Tokenizer]:
    """Set `model_max_length`, which tokenizers may lack, to the most that the encoder takes."""
    # RoBERTa and its kin count positions from just past their padding token.
    skipped = getattr(getattr(encoder, "embeddings", None), "padding_idx", -1) + 1
    positions = getattr(encoder.config, "max_position_embeddings", 0)
    limit = positions - skipped if positions > 0 else 512
    tokenizer.model_max_length = min(tokenizer.model_max_length, limit, MAX_LENGTH)
    return encoder, tokenizer


def _load(name: str | None) -> tuple[PreTrainedModel, Tokenizer]:
    if not name:
        raise InputError(
            "give --encoder: a folder, or a name such as sentence-transformers/all-MiniLM-L6-v2 "
            "(English) or sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
        )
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
