"""The model that a run starts with."""

from dataclasses import replace

from fastrnn.errors import InputError
from fastrnn.models import BSLA, PairModel
from fastrnn.models.siamese import Siamese
from fastrnn.training.data.pairs import Pairs
from fastrnn.training.data.tokens import Tokenizer, Tokens, tokenize
from fastrnn.training.recipes import RECIPES
from fastrnn.training.runs.folder import RunFolder
from fastrnn.training.settings import NEGATIVES, Settings, option

_ARCHITECTURE = "model", "encoder", "vectors", "embedding_size", "hidden_size", "head"


def inherit(settings: Settings, earlier: Settings) -> Settings:
    """Take the architecture of an earlier run, and refuse a setting that asks for another."""
    names = *_ARCHITECTURE, *["max_length"] * (earlier.model == "abcnn")
    kept = {name: getattr(earlier, name) for name in names}
    for name, value in kept.items():
        if getattr(settings, name) not in (value, getattr(Settings, name)):
            raise InputError(f"--from brings its own {option(name)}, {value}; leave that out")
    default_rate = settings.lr == Settings(model=settings.model).lr
    other_model = settings.model != earlier.model
    return replace(settings, **kept, lr=None if default_rate and other_model else settings.lr)


def new_model(
    settings: Settings, pairs: Pairs, origin: RunFolder | None = None
) -> tuple[Settings, PairModel, Tokenizer, Tokens]:
    """Return the settings with nothing left open, the model, its tokenizer and the tokens."""
    recipe, learnt = RECIPES[settings.model], {}
    if origin is None:
        source, tokenizer = recipe.create(settings, pairs)
    else:
        earlier, tokenizer, _ = origin.load()
        source, tokenizer = recipe.carry_over(earlier, tokenizer, pairs)
        learnt = {k: v for k, v in earlier.state_dict().items() if not k.startswith("embedding.")}
    tokens = tokenize(pairs, tokenizer, settings.max_length or tokenizer.model_max_length)
    length = settings.max_length or max(int(tokens.lengths.max()), 3)
    model = recipe.build(source, replace(settings, max_length=length))
    has_vectors = isinstance(model, Siamese) and not model.aligned
    settings = settings.filled({"max_length": length, "negatives": NEGATIVES * has_vectors})
    if learnt:
        model.load_state_dict(model.state_dict() | learnt)
    elif isinstance(model, BSLA) and settings.negatives:
        model.start_as_mean()
    return settings, model, tokenizer, replace(tokens, limit=length)
