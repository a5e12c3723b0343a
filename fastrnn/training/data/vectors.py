"""Pretrained word vectors, from a word2vec or GloVe file."""

import csv
import zlib
from functools import lru_cache, partial
from lzma import LZMAError
from os import PathLike
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from fastrnn.errors import InputError
from fastrnn.training.data.vocabulary import split_words
from fastrnn.training.settings import MAX_WIDTH

# Such files list the most frequent words first.
MAX_VECTORS = 500_000


class Vectors(NamedTuple):
    rows: dict[str, int]  # by the vocabulary's spelling; of several spellings, the file's first
    table: np.ndarray


def read_vectors(path: str | PathLike[str]) -> Vectors:
    """Read text, or word2vec's binary form if the name holds `.bin`; `.gz` and `.bz2` too."""
    try:
        file = Path(path).resolve()
        return _read(file, file.stat().st_mtime_ns)
    except (OSError, EOFError, BadZipFile, LZMAError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    except (IndexError, ValueError) as error:
        raise InputError(
            f"{path}: expected UTF-8 lines of a word and its numbers, or binary word2vec named "
            f".bin ({' '.join(str(error).split())[:100]})"
        ) from error


@lru_cache(maxsize=1)  # a comparison asks once for each model
def _read(path: Path, modified: int) -> Vectors:
    words, table = (_binary if ".bin" in map(str.lower, path.suffixes) else _text)(path)
    if not np.isfinite(table).all() or not table.any():
        raise ValueError("its numbers must be finite, and not all zero")
    rows: dict[str, int] = {}
    for row, word in enumerate(words):
        if word and len(parts := split_words(word)) == 1:
            rows.setdefault(parts[0], row)
    return Vectors(rows, table)


def _text(path: Path) -> tuple[list[str], np.ndarray]:
    read = partial(
        pd.read_csv, path, sep=r"\s+", header=None, quoting=csv.QUOTE_NONE, na_filter=False
    )
    first = read(nrows=1, dtype=str).iloc[0].tolist()
    header = len(first) == 2 and all(map(str.isdecimal, first))  # word2vec's; GloVe has none
    width = _checked(int(first[1]) if header else len(first) - 1)
    types = {0: str} | dict.fromkeys(range(1, 1 + width), np.float32)
    frame = read(skiprows=int(header), nrows=MAX_VECTORS, dtype=types)
    if header and frame.shape != (min(int(first[0]), MAX_VECTORS), 1 + width):
        raise ValueError(f"its first line promises {first[0]} vectors of {width} numbers")
    return frame.pop(0).tolist(), frame.to_numpy()


def _binary(path: Path) -> tuple[list[str], np.ndarray]:
    from gensim.models import KeyedVectors
    from gensim.utils import open as open_compressed

    with open_compressed(path, "rb") as file:
        _checked(int(file.readline(64).split()[1]))
    loaded = KeyedVectors.load_word2vec_format(path, binary=True, limit=MAX_VECTORS)
    return loaded.index_to_key, loaded.vectors


def _checked(width: int) -> int:
    if not 0 < width <= MAX_WIDTH:
        raise ValueError(f"a vector must have 1 to {MAX_WIDTH} numbers, not {width}")
    return width
