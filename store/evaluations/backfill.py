"""Adds the metrics of a newer protocol version to a stored evaluation, and changes no value."""

import io
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import undefer

from motionboard.evaluator.analysis import analyze_result
from motionboard.evaluator.protocol import Values
from motionboard.evaluator.results import Result
from motionboard.evaluator.seeds import average_over_seeds
from motionboard.store.evaluations.service import build_evaluation, encode_means
from motionboard.store.site import Site
from motionboard.store.tables import Evaluation, Submission

# Allows for a checkpoint that runs on another device or library release than it first did.
_RELATIVE_TOLERANCE = 1e-3

_log = logging.getLogger(__name__)


def compute_backfill(
    site: Site, condition: ColumnElement[bool], submission: Submission, results: Sequence[Result]
) -> dict[str, Any]:
    """Return column values that extend the evaluation that `condition` selects with `results`.

    The mapping is empty if `results` do not reproduce the stored ranking values, since the new
    metrics would then describe other predictions than the stored ones do.
    """
    query = select(Evaluation).where(condition).options(undefer(Evaluation.window_errors))
    with site.open_read_session() as session:
        stored = session.scalars(query).one()
    benchmark, fresh = results[0].benchmark, build_evaluation(submission, results)
    if not all(
        math.isclose(
            fresh.scores.get(scene, {}).get(column.key, math.nan),
            row[column.key],
            rel_tol=_RELATIVE_TOLERANCE,
        )
        for scene, row in stored.scores.items()
        for column in benchmark.protocol.ranking.parts
    ):
        _log.warning("Submission %d now scores differently, and needs rescoring.", submission.id)
        return {}
    arrays: dict[str, Any] = {}
    for evaluation in fresh, stored:
        arrays.update(np.load(io.BytesIO(evaluation.window_errors)))
    np.savez(window_errors := io.BytesIO(), **arrays)
    by_seed = map(
        _merge_values, fresh.scores_by_seed or (), stored.scores_by_seed or (), strict=True
    )
    values = {
        "protocol_version": fresh.protocol_version,
        "scores": _merge_values(fresh.scores, stored.scores),
        "scores_by_seed": list(by_seed) or None,
        "window_errors": window_errors.getvalue(),
        "recording_means": encode_means(benchmark, arrays, fresh.protocol_version),
    }
    newest = max(metric.since_version for metric in benchmark.protocol.plausibility)
    if stored.plausibility and newest > stored.protocol_version:
        plausibility = average_over_seeds([analyze_result(r).plausibility for r in results])
        values["plausibility"] = _merge_values(plausibility, stored.plausibility)
    return values


def _merge_values(fresh: Values, stored: Values) -> Values:
    return {scene: fresh[scene] | row for scene, row in stored.items()}
