"""Previews a custom dataset: proposes its description if it has none, and reads one recording."""

import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from motionboard.evaluator.custom.config import format_description, read_config
from motionboard.evaluator.custom.dataset import find_recordings
from motionboard.evaluator.custom.preview import Preview, read_preview
from motionboard.evaluator.custom.proposal import propose_description
from motionboard.evaluator.custom.splits import read_split_assignment
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.importing.notes import Note
from motionboard.store.imports import outcomes
from motionboard.store.imports.service import get_options
from motionboard.store.tables import DatasetImport
from motionboard.worker.handlers.context import JobContext
from motionboard.worker.handlers.import_source import install_description, list_descriptions

_MAX_TRIED_RECORDINGS = 20
_MAX_PLAYED_RATE = 30


def preview_dataset(context: JobContext[DatasetImport], source: Path, note: Note) -> None:
    """Finish the job as a draft. The description is stored first, so that it can be corrected."""
    site, lease = context.site, context.lease
    options = get_options(lease.subject)
    text = options.description or _find_or_propose_description(source, note)
    outcomes.record_values(site, lease, options=options.model_dump() | {"description": text})
    install_description(source, text)
    config = read_config(list_descriptions(source)[0])
    directory = source / config.get_value("recordings.folder", str, "a relative path", default=".")
    names = list(find_recordings(config, directory, lambda _: None))
    preview: dict[str, Any] = {"recordings": names, "recording": options.recording}
    outcomes.record_values(site, lease, preview=preview)
    # The import would reject an invalid split, so the preview reports it too.
    read_split_assignment(config, names)
    if config.get_raw_value("recordings.ready_cut") is True:
        note("Ready-cut windows are not played before their import.")
    else:
        candidates = [options.recording] if options.recording in names else names
        preview |= _read_first_usable(directory, tomllib.loads(text), candidates)
    outcomes.finish_preview(site, lease, preview)


def _find_or_propose_description(source: Path, note: Note) -> str:
    if len(paths := list_descriptions(source)) == 1:
        note(f"The description is {paths[0].name}, from the dataset's files.")
        # This checks the file's size and encoding.
        read_config(paths[0])
        return paths[0].read_text("utf-8-sig")
    proposal = propose_description(source)
    for text in proposal.notes:
        note(text)
    return format_description(proposal.description)


def _read_first_usable(
    directory: Path, description: dict[str, Any], names: list[str]
) -> dict[str, Any]:
    errors = []
    for name in names[:_MAX_TRIED_RECORDINGS]:
        try:
            return {"recording": name} | _serialize_preview(
                read_preview(directory, description, name)
            )
        except Refusal as error:
            errors.append(error)
    raise errors[0]


def _serialize_preview(preview: Preview) -> dict[str, Any]:
    """Return the motion, (persons, frames, joints, 3) in metres, with its skeleton."""
    stride = max(1, round(preview.frame_rate / _MAX_PLAYED_RATE))
    motion, skeleton = preview.positions[:, ::stride], preview.skeleton
    return {
        "motion": motion.round(3).tolist(),
        "frame_ms": 1000 * stride / preview.frame_rate,
        "parents": skeleton.parents,
        "root": skeleton.root,
        "head": skeleton.head,
        "height_m": float(np.median(np.ptp(motion[..., 2], axis=-1))),
        "duration_s": preview.positions.shape[1] / preview.frame_rate,
    }
