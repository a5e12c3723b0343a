"""How each `--model` is made: afresh for training, and again from a run folder."""

from pathlib import Path
from typing import Any, Protocol

from fastrnn import models
from fastrnn.models import PairModel
from fastrnn.training.data.pairs import Pairs
from fastrnn.training.data.tokens import Tokenizer
from fastrnn.training.recipes.bert import BertRecipe
from fastrnn.training.recipes.words import WordRecipe
from fastrnn.training.settings import Settings


class Recipe(Protocol):
    """The `assets` folder holds what `rebuild` needs besides the settings, weights apart."""

    def create(self, settings: Settings, pairs: Pairs) -> tuple[PairModel, Tokenizer]: ...
    def save(self, model: Any, tokenizer: Any, assets: Path) -> None: ...
    def rebuild(self, settings: Settings, assets: Path) -> tuple[PairModel, Tokenizer]: ...


RECIPES: dict[str, Recipe] = {
    "siamese-lstm": WordRecipe(lambda words, s: models.SiameseLSTM(words, s.hidden_size)),
    "abcnn": WordRecipe(
        lambda words, s: models.ABCNN(words, s.hidden_size, max_length=s.max_length)
    ),
    "esim": WordRecipe(lambda words, s: models.ESIM(words, s.hidden_size)),
    "bimpm": WordRecipe(lambda words, s: models.BiMPM(words, s.hidden_size)),
    "capsule-bigru": WordRecipe(lambda words, s: models.CapsuleBiGRU(words, s.hidden_size)),
    "sla": WordRecipe(
        lambda words, s: models.SLA(words, s.hidden_size, aligned=s.head == "aligned")
    ),
    "bsl": BertRecipe(lambda bert, s: models.BSL(bert, s.hidden_size, max_length=s.max_length)),
    "bsla": BertRecipe(
        lambda bert, s: models.BSLA(
            bert, s.hidden_size, aligned=s.head == "aligned", max_length=s.max_length
        )
    ),
}
