"""Words and their ids, for the models without BERT."""

import json
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from tokenizers.normalizers import NFKC, BertNormalizer, Sequence
from tokenizers.pre_tokenizers import BertPreTokenizer

PADDING, EMPTY, UNKNOWN = "[PAD]", "[EMPTY]", "[UNK]"
MAX_WORDS = 200_000
_SHARED_IDS = 1024

_NORMALIZER = Sequence([NFKC(), BertNormalizer(strip_accents=False)])
_SPLITTER = BertPreTokenizer()


def split_words(text: str) -> list[str]:
    """Lower the case, and cut at spaces, around punctuation and around Chinese characters."""
    return [word for word, _ in _SPLITTER.pre_tokenize_str(_NORMALIZER.normalize_str(text))]


def count_words(texts: Iterable[str]) -> Counter[str]:
    return Counter(word for text in texts for word in split_words(text))


@dataclass
class Vocabulary:
    """Ids run over padding, the empty sentence, the shared ids, `learnt` and then `fixed`.

    Any other word takes one of the shared ids by its hash. An unknown name in both sentences thus
    still matches itself, and two different ones seldom match.
    """

    learnt: list[str]
    fixed: list[str]
    shared_ids: int = _SHARED_IDS

    pad_token_id = 0
    model_max_length = 2048  # some models take memory by the square of this

    def __post_init__(self) -> None:
        first = 2 + self.shared_ids
        self.tokens = [PADDING, EMPTY, *[UNKNOWN] * self.shared_ids, *self.learnt, *self.fixed]
        self.ids = {word: i for i, word in enumerate(self.tokens[first:], first)}
        self.unknown_ids = range(2, first)
        self.learnt_rows = first + len(self.learnt)

    def id(self, word: str) -> int:
        return self.ids.get(word) or 2 + zlib.crc32(word.encode()) % self.shared_ids

    def encode(self, text: str) -> list[int]:
        return list(map(self.id, split_words(text))) or [1]

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str]:
        return [self.tokens[i] for i in ids]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), ensure_ascii=False), "utf-8")

    @classmethod
    def load(cls, path: Path) -> "Vocabulary":
        return cls(**json.loads(path.read_text("utf-8")))
