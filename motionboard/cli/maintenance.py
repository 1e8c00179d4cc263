"""The `backup`, `restore` and `doctor` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from motionboard.cli.common import (
    Device,
    open_local_site,
    require_server_extra,
    validate_output_path,
)
from motionboard.evaluator.errors import MotionboardError

if TYPE_CHECKING:
    from motionboard.store.maintenance.backup_format import Manifest

File = Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False)]


def back_up_site(file: File) -> None:
    """Write the database, benchmarks and files to one file. The site can keep running."""
    require_server_extra()
    from motionboard.progress import show_progress_bar
    from motionboard.store.maintenance.backup import write_backup
    from motionboard.store.settings import load_settings

    settings = load_settings()
    sqlite_path = settings.home / "motionboard.db"
    validate_output_path(file, sqlite_path)
    if not (settings.database_url or sqlite_path.exists()):
        raise MotionboardError(
            f"There is no site in {settings.home}. Set MOTIONBOARD_HOME, and "
            "MOTIONBOARD_DATABASE_URL if the site has one."
        )
    with open_local_site(upgrade=False) as site, show_progress_bar("Backing up") as progress:
        backup_path, manifest, problems = write_backup(site, file, progress)
    size_mb = backup_path.stat().st_size / 1e6
    print(f"Wrote {backup_path}: {_summarize_manifest(manifest)}, {size_mb:,.1f} MB")
    if problems:
        summary = f"The site has missing or damaged data, so {file} was left as it is."
        raise MotionboardError("\n".join([summary, *problems]))


def restore_site(file: File) -> None:
    """Load a backup into an empty site, with any database and storage backend."""
    require_server_extra()
    from sqlalchemy.exc import DBAPIError

    from motionboard.migrations.restore import restore_backup
    from motionboard.progress import show_progress_bar
    from motionboard.store.settings import load_settings

    try:
        with show_progress_bar("Restoring") as progress:
            manifest = restore_backup(load_settings(), file, progress)
    except DBAPIError as error:
        raise MotionboardError(f"The database failed: {error.orig}") from None
    summary = _summarize_manifest(manifest)
    print(f"Restored the site as of {manifest.made_at:%Y-%m-%d %H:%M} UTC: {summary}")


def diagnose_site(
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Fail unless models can use every GPU.")
    ] = False,
    device: Device = "auto",
) -> None:
    """Check the database, broker, storage, benchmarks, workers, sandbox and GPU."""
    require_server_extra()
    from motionboard.cli.doctor import run_checks

    has_failed = False
    for subject, (verdict, text) in run_checks(device, needs_gpu=gpu):
        print(f"{verdict:<5}{subject:<14}{text}", flush=True)
        has_failed |= verdict == "FAIL"
    if has_failed:
        raise MotionboardError("A check failed; see the FAIL lines above.")


def _summarize_manifest(manifest: Manifest) -> str:
    counts = manifest.rows["users"], manifest.rows["submissions"], manifest.files
    return "accounts {:,}, submissions {:,}, files {:,}".format(*counts)
