"""Options and helpers that several commands share."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from motionboard.evaluator.errors import MotionboardError

if TYPE_CHECKING:
    from motionboard.store.site import Site
    from motionboard.store.tables import User

BenchmarkName = Annotated[str, typer.Argument(metavar="BENCHMARK")]
Server = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Use this server, as the owner of MOTIONBOARD_TOKEN."),
]
ScoredSplit = Annotated[
    Literal["test", "validation"], typer.Option(help="The split that the predictions are for.")
]


def parse_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]{0,2}))?", text):
        raise typer.BadParameter(f"{text!r} is not auto, cpu, cuda or cuda:N, such as cuda:1.")
    return text


Device = Annotated[
    str,
    typer.Option(
        parser=parse_device,
        metavar="auto|cpu|cuda|cuda:N",
        help="The device for models. auto uses the first GPU if there is one.",
    ),
]


def validate_output_path(output: Path, *sources: Path) -> None:
    """Check, before any long work, that `output` is writable and is none of `sources`."""
    if not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        raise MotionboardError(f"{output.parent} is not a writable directory.")
    if output.exists() and not output.is_file():
        raise MotionboardError(f"{output} exists and is not a regular file.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in sources):
        raise MotionboardError(f"{output} is also read by this command. Write to another file.")


def get_local_user(site: Site) -> User:
    """Return the owner of MOTIONBOARD_TOKEN, or else the site's first admin."""
    from motionboard.store.accounts import tokens, users

    token = os.environ.get("MOTIONBOARD_TOKEN", "").strip()
    return tokens.authenticate_api_token(site, token) if token else users.get_first_admin(site)


def fetch_benchmark(name: str) -> None:
    """Download benchmark `name` from the site's bucket, if any. Call before using it."""
    if os.environ.get("MOTIONBOARD_STORAGE_URL"):
        site = _create_site()
        from motionboard.store.files import benchmark_sync

        benchmark_sync.sync_benchmark(site, name)


def publish_benchmark(name: str) -> None:
    """Upload benchmark `name` to the site's bucket, if any. Call after an import."""
    if os.environ.get("MOTIONBOARD_STORAGE_URL"):
        site = _create_site()
        from motionboard.store.files import benchmark_sync

        benchmark_sync.publish_benchmark(site, name)


def generate_password() -> str:
    return secrets.token_hex(10)


def require_server_extra() -> None:
    if not all(map(find_spec, ("alembic", "argon2", "celery", "fastapi", "pydantic_settings"))):
        raise MotionboardError(
            "Working on a site directly needs the server extra: install Motionboard again as "
            "`motionboard[server]`. To use a remote site, pass --server URL."
        )


@contextmanager
def open_local_site(*, upgrade: bool = True) -> Iterator[Site]:
    """Yield the site in MOTIONBOARD_HOME, migrated to `revision`, by default the latest.

    Without `create`, a database that has no schema is an error and is left unchanged.
    """
    site = _create_site()
    from sqlalchemy.exc import DBAPIError

    from motionboard.migrations import require_known_schema, upgrade_schema

    try:
        if upgrade:
            upgrade_schema(site.engine)
        else:
            require_known_schema(site.engine)
        yield site
    except DBAPIError as error:
        raise MotionboardError(f"The database {site.engine.url} failed: {error.orig}") from None
    finally:
        site.engine.dispose()


def _create_site() -> Site:
    require_server_extra()
    from motionboard.store.settings import load_settings
    from motionboard.store.site import Site

    return Site(load_settings())
