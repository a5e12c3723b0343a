"""The `fastrnn` command."""

import sys

import typer

from fastrnn.cli import bench, info, pairs
from fastrnn.errors import InputError

app = typer.Typer(
    help="Fused recurrent layers for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("info")(info.info)
app.command("bench")(bench.bench)
app.command("train")(pairs.train)
app.command("eval")(pairs.evaluate)
app.command("predict")(pairs.predict)

_TEXT_EXTRA = {"accelerate", "matplotlib", "pandas", "safetensors", "sklearn", "transformers"}


def main() -> None:
    try:
        app(prog_name="fastrnn")
    except InputError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _TEXT_EXTRA:
            raise
        sys.exit(f'error: this command needs {error.name}; install with: pip install ".[text]"')
