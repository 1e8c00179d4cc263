"""Determines what kind of entry an upload is, and whether its owner and its board admit it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.formats.checkpoint_detection import check_checkpoint
from motionboard.evaluator.formats.code_package import ENTRY_FILE, open_package
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.scoring import check_headers
from motionboard.evaluator.seeds import group_seeds
from motionboard.store.challenges.runtime import require_code_permission
from motionboard.store.site import Site
from motionboard.store.submissions import staging
from motionboard.store.submissions.reproduction import authorize_reproduction
from motionboard.store.tables import Board, RefusedUpload, User
from motionboard.store.validation import Details

EntryKind = Literal["predictions", "checkpoints", "code"]


def check_details(site: Site, owner: User, board: Board, details: Details) -> None:
    """Apply the rules that need only `details`, so that they can refuse before the upload."""
    if details.code or details.reproduce:
        require_code_permission(site, owner, reproduce=details.reproduce)
    if details.reproduce:
        authorize_reproduction(site, owner, board)
    if board.min_level == "reproduced" and not details.reproduce:
        raise Refusal.from_mismatch(
            f"{board.name} takes only entries that the site trains itself",
            expected=f"source code with train_model in its {ENTRY_FILE}",
            fix="Submit it with --reproduce, reproduce=True or the form's option to train it",
        )


def validate_files(
    site: Site,
    owner: User,
    benchmark: Benchmark,
    board: Board,
    files: Sequence[NamedFile],
    details: Details,
) -> EntryKind:
    """Check the headers of `files` and return their kind.

    A refusal of their content counts against the quota, but one by a rule or a permission does not.
    """
    check_details(site, owner, board, details)
    with record_refusals(site, owner, board):
        validate = _validate_seeds if details.seeds else _validate_entry
        kind = validate(benchmark, board, files, details)
    if kind == "code":
        require_code_permission(site, owner)
    elif kind == "predictions" and board.min_level != "predictions":
        raise Refusal.from_mismatch(
            f"{board.name} takes only entries that the site runs itself, and these files are no "
            "model",
            expected="a checkpoint or a code package",
            fix="Write your model out with motionboard.export_onnx, or submit its code",
        )
    return kind


@contextmanager
def record_refusals(site: Site, owner: User, board: Board) -> Iterator[None]:
    try:
        yield
    except Refusal:
        with site.begin_transaction() as session:
            session.add(RefusedUpload(board_id=board.id, owner_id=owner.id))
        raise


def _validate_entry(
    benchmark: Benchmark, board: Board, files: Sequence[NamedFile], details: Details
) -> EntryKind:
    with open_package(files) as package:
        if package:
            if details.reproduce:
                package.check_source_only()
            return "code"
    if details.code or details.reproduce:
        raise Refusal.from_mismatch(
            f"There is no {ENTRY_FILE} in {format_list(file.name for file in files)}",
            expected="a code package, with that file at its top",
            fix="`motionboard starter` writes an example",
        )
    if check_checkpoint(files):
        return "checkpoints"
    if board.min_level == "predictions":
        size = sum(file.path.stat().st_size for file in files)
        staging.validate_size(benchmark, size, predictions=True)
        check_headers(benchmark, files)
    return "predictions"


def _validate_seeds(
    benchmark: Benchmark, board: Board, files: Sequence[NamedFile], details: Details
) -> EntryKind:
    labels_by_kind: dict[EntryKind, list[str]] = {}
    for seed in group_seeds(files):
        with seed.label_refusals():
            kind = _validate_entry(benchmark, board, seed.files, details)
        labels_by_kind.setdefault(kind, []).append(seed.label)
    if len(labels_by_kind) > 1:
        groups = (
            f"{kind}, in {format_list(labels)}" for kind, labels in sorted(labels_by_kind.items())
        )
        raise Refusal.from_mismatch(
            f"The seeds mix {', with '.join(groups)}",
            expected="only checkpoints, only code or only predictions",
            fix="Give the same kind of file for every seed",
        )
    return kind
