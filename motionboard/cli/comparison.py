"""The `compare` command."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from motionboard.cli import common
from motionboard.evaluator.errors import InvalidInput


def compare_predictions(
    benchmark: common.BenchmarkName,
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="One file or directory for each entry. The first is the baseline.",
        ),
    ],
    split: common.ScoredSplit = "test",
    server: common.Server = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the ranking metric.")
    ] = None,
    horizon_ms: Annotated[
        int | None, typer.Option(metavar="MS", help="By default, the mean over horizons.")
    ] = None,
    scene: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, every scene.")
    ] = None,
    term: Annotated[
        str | None, typer.Option(metavar="NAME", help="The columns that --format prints.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the JSON of the REST API's comparison.")
    ] = False,
    format: Annotated[
        Literal["csv", "latex", "markdown"] | None,
        typer.Option(help="Print the tables in this format."),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(metavar="REPORT.html", help="Also write a page with plots and the viewer."),
    ] = None,
) -> None:
    """Compare local predictions with paired tests, as the site would."""
    from motionboard.local_comparison import compare
    from motionboard.progress import show_progress_bar

    if as_json and format:
        raise InvalidInput(f"--json and --format {format} both select the output. Pass only one.")
    if html:
        # Without its value, --html would take the first prediction file and overwrite it.
        if html.suffix.lower() not in (".html", ".htm"):
            raise InvalidInput(f"--html is {html}. Expected a file name that ends in .html.")
        common.validate_output_path(html, *files)
    if not server:
        common.fetch_benchmark(benchmark)
    with show_progress_bar("Scoring", enabled=sys.stderr.isatty()) as progress:
        comparison = compare(
            benchmark,
            _name_entries(files),
            split,
            server=server,
            metric=metric,
            horizon_ms=horizon_ms,
            scene=scene,
            term=term,
            progress=progress,
        )
    for name, result in comparison.results.items():
        for note in result.notes:
            print(f"Note on {name}: {note}", file=sys.stderr)
    if format:
        # CSV has its own line endings, which a text stream would translate on Windows.
        sys.stdout.buffer.write(comparison.format_table(format).encode())
    else:
        print(json.dumps(comparison.to_dict()) if as_json else comparison)
    if html:
        comparison.write_html(html)
        print(f"Wrote {html}.", file=sys.stderr)


def _name_entries(files: list[Path]) -> dict[str, Path]:
    """Name each entry by its file's stem or, if two stems are equal, by its path."""
    if repeated := [path for path in files if files.count(path) > 1]:
        raise InvalidInput(f"{repeated[0]} is given twice. Expected different entries.")
    stems = [path.absolute().name if path.is_dir() else path.stem for path in files]
    entries = dict(zip(stems, files, strict=True))
    return entries if len(entries) == len(files) else {str(path): path for path in files}
