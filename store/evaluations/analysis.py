"""An evaluation's analysis: plausibility, per-joint errors and the viewer's motion files."""

import io
import math
from collections.abc import Sequence
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy
from sqlalchemy import update

from motionboard.evaluator.analysis import analyze_result
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import NotFound
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.results import Result
from motionboard.evaluator.scenes import Scene
from motionboard.evaluator.seeds import average_over_seeds
from motionboard.store.boards.service import lock_board, mark_changed
from motionboard.store.evaluations.backfill import compute_backfill
from motionboard.store.evaluations.service import list_private_results
from motionboard.store.files import garbage_collection
from motionboard.store.jobs import leases
from motionboard.store.site import Site
from motionboard.store.storage.temporary_directories import create_temporary_directory
from motionboard.store.tables import Evaluation, Submission

_MAX_COORDINATE_M = 32
_HEADER_BYTES = 1024


def record_analysis(
    site: Site, lease: leases.Lease[Evaluation], submission: Submission, results: Sequence[Result]
) -> None:
    """Store the analysis averaged over `results`, one per seed, and the first seed's motion."""
    evaluation = lease.subject
    partitions = (
        (Evaluation.id, results),
        (Evaluation.public_evaluation_id, list_private_results(results)),
    )
    changes = []
    for column, seed_results in partitions:
        if not seed_results:
            continue
        condition, values = column == evaluation.id, {}
        if evaluation.protocol_version < seed_results[0].benchmark.protocol.version:
            values = compute_backfill(site, condition, submission, seed_results)
        if evaluation.plausibility is None:
            _store_motion(site, submission, seed_results[0])
            plausibility, joint_errors = map(
                average_over_seeds, zip(*map(analyze_result, seed_results), strict=True)
            )
            values |= {"plausibility": plausibility, "joint_errors": joint_errors}
        if values:
            changes.append(update(Evaluation).where(condition).values(values))
    with site.begin_transaction() as session:
        lock_board(session, submission.board_id)
        leases.complete_job(session, lease)
        for change in changes:
            session.execute(change)
        mark_changed(session, submission)


def read_predicted_window(
    site: Site, benchmark: Benchmark, submission_id: int, scene: Scene, row: int
) -> Floats:
    """Read the viewer's window at index `row`, in metres, without reading the whole file."""
    key = _build_motion_key(benchmark, submission_id, scene)
    try:
        header = io.BytesIO(site.storage.read(key, 0, _HEADER_BYTES))
        npy.read_magic(header)
        (_, *shape), _, dtype = npy.read_array_header_1_0(header)
        length = math.prod(shape) * dtype.itemsize
        millimetres = site.storage.read(key, header.tell() + row * length, length)
        metres: Floats = np.frombuffer(millimetres, dtype).reshape(shape) / 1000
    except (FileNotFoundError, TokenError, ValueError) as error:
        raise NotFound(
            f"The viewer's files of submission {submission_id} are missing or damaged. Its scores "
            "are not affected. An admin can rebuild the files by scoring it again."
        ) from error
    return metres


def _store_motion(site: Site, submission: Submission, result: Result) -> None:
    """Store the predictions as int16 millimetres, which suffices for display at half the size."""
    with create_temporary_directory(site.home) as directory:
        for scene, predicted in result.predictions.items():
            millimetres = np.clip(
                predicted, -_MAX_COORDINATE_M, _MAX_COORDINATE_M, dtype=np.float32, order="C"
            )
            millimetres *= 1000
            path = directory / "motion.npy"
            np.save(path, np.rint(millimetres, millimetres).astype("<i2"))
            site.storage.put(_build_motion_key(result.benchmark, submission.id, scene), path)


def _build_motion_key(benchmark: Benchmark, submission_id: int, scene: Scene) -> str:
    return f"{garbage_collection.MOTION_PREFIX}{submission_id}/{scene.name}{benchmark.suffix}.npy"
