"""The `fastrnn` command."""

import sys

import typer

from fastrnn.cli import bench, compare, info, run, scoring, search, train
from fastrnn.errors import InputError

app = typer.Typer(
    help="Fused recurrent layers for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("info")(info.info)
app.command("run", context_settings=run.SETTINGS)(run.run)
app.command("bench")(bench.bench)
app.command("train")(train.train)
app.command("compare")(compare.compare)
app.command("eval")(scoring.evaluate)
app.command("predict")(scoring.predict)
app.command("search")(search.search)
app.command("dedupe")(search.dedupe)

_TEXT = """accelerate chardet matplotlib pandas pyarrow python_calamine safetensors scipy sklearn
    tabulate tokenizers transformers"""
_EXTRAS = {**dict.fromkeys(_TEXT.split(), "text"), "gensim": "vectors"}


def main() -> None:
    try:
        app(prog_name="fastrnn")
    except InputError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get((error.name or "").partition(".")[0])):
            raise
        sys.exit(f'error: this command needs {error.name}; install with: pip install ".[{extra}]"')
