"""Reads the source code of a reproduction, which everyone who sees its run may read."""

import io
import zipfile

from pydantic import BaseModel
from sqlalchemy import select

from motionboard.evaluator.errors import NotFound
from motionboard.store.site import Site
from motionboard.store.tables import Run


class SourceFile(BaseModel):
    path: str
    size: int
    text: str


def load_source_archive(site: Site, run: Run) -> bytes:
    with site.open_read_session() as session:
        archive = session.scalar(select(Run.source_archive).where(Run.id == run.id))
    if archive is None:
        raise NotFound(f"Run {run.id} has no submitted source code.")
    return archive


def list_source_files(site: Site, run: Run) -> list[SourceFile]:
    with zipfile.ZipFile(io.BytesIO(load_source_archive(site, run))) as archive:
        return [
            SourceFile(path=info.filename, size=info.file_size, text=archive.read(info).decode())
            for info in archive.infolist()
        ]
