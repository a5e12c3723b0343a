"""`fastrnn search` and `fastrnn dedupe`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fastrnn import training
from fastrnn.cli.options import Freeze, Json, Run, TableOptions, dtype_of, panel, with_options
from fastrnn.cli.output import print_records, set_up_messages

_SENTENCES = "A table, or a sentence on each line."
Text = Annotated[str | None, panel("Data", "The sentences' column: name, or number from 1.")]


def _read(file: Path, text: str | None, shared: dict[str, Any]) -> Any:
    from fastrnn.training.data.sentences import read_sentences

    set_up_messages()
    return read_sentences(file, TableOptions(**shared).columns(), text)


@with_options(TableOptions)
def search(
    run: Run,
    corpus: Annotated[Path, Argument(metavar="CORPUS", help=_SENTENCES)],
    queries: Annotated[list[str], Argument(metavar="QUERY...", help="Each in quotes.")],
    k: Annotated[int, Option("-k", "--k", help="Hits for each query.", min=1)] = 5,
    as_json: Json = False,
    freeze: Freeze = None,
    text: Text = None,
    **shared: Any,
) -> None:
    """Print as CSV the sentences of a file that match each query best."""
    texts, numbers, others = _read(corpus, text, shared)
    matcher = training.Matcher(run, progress=True, freeze=dtype_of(freeze))
    rows = (
        [query, hit.text, hit.probability, hit.probability >= matcher.threshold, numbers[hit.index]]
        + [cells[hit.index] for _, cells in others]
        for query, hits in zip(queries, matcher.search(queries, texts, k), strict=True)
        for hit in hits
    )
    names = ["query", "text", "probability", "same", "row", *(name for name, _ in others)]
    print_records(names, rows, as_json)


@with_options(TableOptions)
def dedupe(
    run: Run,
    file: Annotated[Path, Argument(metavar="FILE", help=_SENTENCES)],
    threshold: Annotated[
        float | None, Option(help="The least probability.", show_default="the run's")
    ] = None,
    as_json: Json = False,
    freeze: Freeze = None,
    text: Text = None,
    **shared: Any,
) -> None:
    """Print as CSV the pairs of a file's sentences that mean the same."""
    texts, numbers, others = _read(file, text, shared)
    found = training.Matcher(run, progress=True, freeze=dtype_of(freeze)).duplicates(
        texts, threshold
    )
    columns = [("row", numbers), *others]
    names = [f"{name}_{side}" for name, _ in columns for side in "ab"]
    rows = (
        [texts[i], texts[j], probability, *(cells[n] for _, cells in columns for n in (i, j))]
        for i, j, probability in found
    )
    print_records(["text_a", "text_b", "probability", *names], rows, as_json)
    typer.echo(f"{len(found):,} matching pairs among {len(texts):,} sentences", err=True)
