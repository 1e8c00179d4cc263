"""The `motionboard` command.

Commands import what they need when they run, so that `--help` is quick and the base install works
without the server's libraries.
"""

import atexit
import gc
import io
import os
import sys

import typer

from motionboard.cli import (
    comparison,
    data,
    demo,
    maintenance,
    models,
    rules,
    servers,
    submissions,
    training,
    users,
)
from motionboard.evaluator.errors import MotionboardError
from motionboard.version import __version__

app = typer.Typer(
    help="A self-hosted leaderboard for 3D human motion prediction. State is stored in "
    "MOTIONBOARD_HOME, by default ~/.motionboard.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo.run_demo)
app.command("serve")(servers.serve_site)
app.command("worker")(servers.run_worker)
app.command("import", cls=data.ImportCommand)(data.import_dataset)
app.command("describe")(data.describe_recordings)
app.command("benchmarks")(data.list_benchmarks)
app.command("inputs")(data.write_inputs)
app.command("rules")(rules.manage_rules)
app.command("score")(submissions.score_predictions)
app.command("compare")(comparison.compare_predictions)
app.command("submit")(submissions.submit_entry)
app.command("models")(models.list_models)
app.command("predict")(models.run_prediction)
app.command("starter")(models.write_starter_package)
app.command("train")(training.train_model)
app.command("promote")(training.promote_run)
app.command("backup")(maintenance.back_up_site)
app.command("restore")(maintenance.restore_site)
app.command("doctor")(maintenance.diagnose_site)
app.add_typer(users.app, name="user")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, help="Print the version."
    ),
) -> None:
    pass


def main() -> None:
    # Extra threads only busy-wait on the small matrices of scoring. NumPy reads this on import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Skip the garbage collection of every imported library's objects at exit.
    atexit.register(gc.freeze)
    # A pipe's encoding, such as cp932 on Windows, may lack characters of the output.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="motionboard")
    except MotionboardError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"Error: {prefix}{error.strerror or error}.")
