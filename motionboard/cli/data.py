"""The commands that import a dataset, list the benchmarks and export a benchmark's windows."""

import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from motionboard.cli.common import BenchmarkName, Server, fetch_benchmark, publish_benchmark


class ImportCommand(TyperCommand):
    """Lists the presets in its help. The registry loads NumPy, so it is imported on demand."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from motionboard.evaluator.dataset_import import describe_sources

        with formatter.section("Presets, and their PATH"):
            formatter.write_dl(list(describe_sources().items()))


def import_dataset(
    dataset: Annotated[str, typer.Argument(metavar="PRESET", help="The format of the files.")],
    path: Annotated[Path, typer.Argument(help="The dataset's file or directory.")],
    name: Annotated[str, typer.Option(metavar="BENCHMARK", help="What to call the benchmark.")],
    sealed: Annotated[
        bool | None,
        typer.Option(
            "--sealed/--no-sealed",
            help="Sealed: no test input contains ground truth. The default unless --official, "
            "and always so with private recordings.",
        ),
    ] = None,
    official: Annotated[
        bool,
        typer.Option(
            "--official",
            help="It is the real, whole dataset, which is checked. Keeps the published windows.",
        ),
    ] = False,
    private: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RECORDING",
            help="Score this test recording apart from the public ones. Repeat it, or use * and ?.",
        ),
    ] = None,
) -> None:
    """Make a benchmark from a dataset's raw files."""
    from motionboard.evaluator import dataset_import
    from motionboard.evaluator.benchmark import get_default_home
    from motionboard.evaluator.importing.sealing import describe_sealing
    from motionboard.progress import show_progress_bar

    if dataset not in (names := dataset_import.describe_sources()):
        raise typer.BadParameter(
            f"{dataset!r} is not one of {', '.join(names)}.", param_hint="PRESET"
        )
    notes: list[str] = []
    fetch_benchmark(name)
    with show_progress_bar(f"Importing {dataset}") as progress:
        benchmark = dataset_import.import_dataset(
            dataset,
            path,
            get_default_home(),
            name,
            sealed=sealed,
            official=official,
            private=private or (),
            progress=progress,
            note=notes.append,
        )
    publish_benchmark(name)
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
    print(f"Imported {benchmark.name} ({benchmark.label}) into {benchmark.directory}")
    for line in dataset_import.describe_windows(benchmark):
        print(f"  {line}")
    print(describe_sealing(benchmark))
    if benchmark.private:
        print(
            f"It takes no entries until you run `motionboard rules {name} --opens-at now` (or a "
            f"time), and then only from the accounts of `motionboard user allow USER {name}`."
        )


def describe_recordings(
    directory: Annotated[Path, typer.Argument(help="A directory of recordings.")],
) -> None:
    """Print a proposed TOML file for `import custom`, from the recordings in a directory."""
    from motionboard.evaluator.custom.config import format_description
    from motionboard.evaluator.custom.proposal import propose_description

    proposal = propose_description(directory)
    print(format_description(proposal.description, proposal.notes), end="")


def list_benchmarks(server: Server = None) -> None:
    """List the imported benchmarks, one a line."""
    if server:
        from motionboard.client.api import Client

        details = {
            info["name"]: _describe_benchmark(
                info["protocol"], info["data_label"], info["window_counts"], info["data_hash"]
            )
            for info in Client(server).call("GET", "/benchmarks")
        }
    else:
        details = _describe_local_benchmarks()
    if not details:
        print("There are no benchmarks yet; see `motionboard import`.", file=sys.stderr)
    for name, text in details.items():
        print(f"{name:<{max(map(len, details))}}  {text}")


def _describe_local_benchmarks() -> dict[str, str]:
    from motionboard.evaluator import benchmark as benchmarks
    from motionboard.evaluator.errors import MotionboardError

    home, details = benchmarks.get_default_home(), {}
    for name in benchmarks.list_benchmark_names(home):
        try:
            opened = benchmarks.open_benchmark(home, name)
            details[name] = _describe_benchmark(
                opened.protocol.name, opened.label, opened.window_counts, opened.data_hash
            )
        except MotionboardError as error:
            details[name] = str(error)
    return details


def _describe_benchmark(
    protocol_name: str, label: str, window_counts: Mapping[Any, int], data_hash: str
) -> str:
    splits = ("train", "validation", "test")
    counts = ", ".join(f"{window_counts[split]:,} {split}" for split in splits)
    return f"{protocol_name}; {label}; {counts} windows; data hash {data_hash[:12]}"


def write_inputs(
    benchmark: BenchmarkName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.npz", dir_okay=False)],
    split: Annotated[
        Literal["test", "train", "validation"],
        typer.Option(help="Training and validation data come with their futures."),
    ] = "test",
    futures: Annotated[
        bool, typer.Option("--futures", help="Add the test split's ground truth.")
    ] = False,
    server: Server = None,
) -> None:
    """Write a benchmark's observed frames to an .npz file."""
    if server:
        from motionboard.client.api import Client

        Client(server).inputs(benchmark, output, split=split, futures=futures)
    else:
        from motionboard.evaluator.benchmark import get_default_home, open_benchmark
        from motionboard.evaluator.downloads import expand_split_file

        fetch_benchmark(benchmark)
        opened = open_benchmark(get_default_home(), benchmark)
        source = opened.get_download_path(split, futures=futures)
        if opened.is_packed:
            blocks = expand_split_file(opened, source)
            with output.open("wb") as stream:
                stream.writelines(blocks)
        else:
            shutil.copyfile(source, output)
    print(f"Wrote {output}")
