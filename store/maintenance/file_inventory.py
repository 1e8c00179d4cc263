"""Lists the stored files that a database refers to, and finds the missing ones."""

from dataclasses import dataclass, field

from sqlalchemy import Connection, select

from motionboard.store.files import garbage_collection
from motionboard.store.files.submission_files import build_storage_key, is_deleted
from motionboard.store.storage.base import Storage
from motionboard.store.tables import PENDING, Evaluation, Run, Submission
from motionboard.store.training.service import format_weights_name


@dataclass
class Inventory:
    required: dict[str, int | None] = field(default_factory=dict)
    """The size of each key, or None if it is unknown. A prefix must have at least one file."""
    digests: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each uploaded file, and of each finished run's weights."""
    optional: set[str] = field(default_factory=set)
    """The resume states that unfinished runs may have saved."""

    def scan_storage(self, storage: Storage) -> tuple[dict[str, int], list[str]]:
        """Return the existing files' sizes, and the keys that are missing or of a wrong size."""
        sizes, missing_keys = {}, set(self.required)
        for prefix in garbage_collection.SUBMISSIONS_PREFIX, garbage_collection.MOTION_PREFIX:
            for key, size in storage.list_files(prefix):
                directory, _, name = key.rpartition("/")
                if key in self.required or key in self.optional:
                    sizes[key] = size
                    if self.required.get(key) in (None, size):
                        missing_keys.discard(key)
                elif f"{directory}/" in self.required and not name.startswith("."):
                    sizes[key] = size
                    missing_keys.discard(f"{directory}/")
        return sizes, sorted(missing_keys)


def build_inventory(connection: Connection) -> Inventory:
    """Read only columns that every released schema has, since a backup does not migrate."""
    inventory = Inventory()
    is_evaluation = Evaluation.submission_id == Submission.id
    analysed = (
        select(Evaluation.id).where(is_evaluation, Evaluation.plausibility.is_not(None)).exists()
    )
    is_erased = Submission.method == ""
    entries = select(Submission.id, Submission.storage_key, Submission.files, analysed)
    for id, storage_key, files, is_analysed in connection.execute(
        entries.where(garbage_collection.RETAINS_FILES, ~is_erased)
    ):
        for index, file in enumerate(files):
            if not is_deleted(file):
                key = build_storage_key(storage_key, index)
                inventory.required[key], inventory.digests[key] = file["size"], file["sha256"]
        if is_analysed:
            inventory.required[f"{garbage_collection.MOTION_PREFIX}{id}/"] = None
    runs = select(Run.storage_key, Run.model, Run.seeds, Run.status, Submission.files)
    for storage_key, model, seeds, status, files in connection.execute(
        runs.outerjoin(Run.submission).where(Run.model != Run.CODE_MODEL)
    ):
        # A run's entry has a copy of each seed's weights, under the same name.
        inventory.digests |= {
            build_storage_key(storage_key, file["name"]): file["sha256"] for file in files or ()
        }
        for key in (
            build_storage_key(storage_key, format_weights_name(model, seed)) for seed in seeds
        ):
            if status == "done":
                inventory.required[key] = None
            elif status in PENDING:
                inventory.optional.add(f"{key}.resume")
    return inventory
