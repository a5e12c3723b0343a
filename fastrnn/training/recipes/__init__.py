"""How each `--model` is made: afresh for training, and again from a run folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from fastrnn import models
from fastrnn.models import PairModel
from fastrnn.training.data.pairs import Pairs
from fastrnn.training.data.tokens import Tokenizer
from fastrnn.training.recipes.bert import BertRecipe
from fastrnn.training.recipes.words import WordRecipe
from fastrnn.training.settings import PAPER, Settings


class Recipe(Protocol):
    """A model is built on a source, an encoder or an embedding, which comes with a tokenizer."""

    @property
    def build(self) -> Callable[[Any, Settings], PairModel]: ...
    @property
    def required(self) -> tuple[str, ...]:
        """The files that `save` always writes."""

    def create(self, settings: Settings, pairs: Pairs) -> tuple[Any, Tokenizer]: ...
    def save(self, model: Any, tokenizer: Any, assets: Path) -> None: ...
    def restore(self, assets: Path) -> tuple[Any, Tokenizer]:
        """Return what was saved, without its weights."""

    def carry_over(self, model: Any, tokenizer: Any, pairs: Pairs) -> tuple[Any, Tokenizer]:
        """Return a trained model's source, ready for new pairs."""


def _steps(settings: Settings) -> int:
    return settings.max_length or int(PAPER["max_length"])


RECIPES: dict[str, Recipe] = {
    "siamese-lstm": WordRecipe(lambda words, s: models.SiameseLSTM(words, s.hidden_size)),
    "abcnn": WordRecipe(lambda words, s: models.ABCNN(words, s.hidden_size, max_length=_steps(s))),
    "esim": WordRecipe(lambda words, s: models.ESIM(words, s.hidden_size)),
    "bimpm": WordRecipe(lambda words, s: models.BiMPM(words, s.hidden_size)),
    "capsule-bigru": WordRecipe(lambda words, s: models.CapsuleBiGRU(words, s.hidden_size)),
    "sla": WordRecipe(
        lambda words, s: models.SLA(words, s.hidden_size, aligned=s.head == "aligned")
    ),
    "bsl": BertRecipe(lambda bert, s: models.BSL(bert, s.hidden_size, max_length=_steps(s))),
    "bsla": BertRecipe(
        lambda bert, s: models.BSLA(
            bert, s.hidden_size, aligned=s.head == "aligned", max_length=_steps(s)
        )
    ),
}
