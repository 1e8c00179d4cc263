"""Reference entries, which have no owner and whose method names are reserved."""

import re
import time
import unicodedata
from typing import Any

from sqlalchemy import update

from motionboard.evaluator.baselines import PARAMETER_FREE_BASELINES, predict_parameter_free
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import DamagedBenchmark
from motionboard.evaluator.inference_cost import Cost
from motionboard.evaluator.integrity import verify_ground_truth
from motionboard.evaluator.results import Result
from motionboard.evaluator.scoring import score_parameter_free
from motionboard.store.boards.service import create_board, find_board, get_board
from motionboard.store.errors import InvalidInput
from motionboard.store.evaluations.service import add_evaluations, build_evaluations
from motionboard.store.jobs.queue import enqueue_job
from motionboard.store.site import Site
from motionboard.store.tables import SCORE_QUEUE, Board, Submission

REFERENCE_OWNER = "Motionboard"

_MAX_INLINE_WINDOWS = 1000
_DESCRIPTION = "A baseline that needs no training."


def validate_method_name(benchmark: Benchmark, method: str) -> None:
    visible = (c for c in unicodedata.normalize("NFKC", method) if unicodedata.category(c) != "Cf")
    # A `.variant` suffix is reserved too, unless a qualifier in parentheses follows it.
    name = re.sub("[ _]", "-", re.sub(r"\.[^(]*$", "", "".join(visible).casefold()))
    if name in benchmark.protocol.reference_methods:
        raise InvalidInput(
            f"method: {method} is reserved for the baseline that this site trains and runs itself. "
            f'Add what sets yours apart, as in "{method} (our weights)".'
        )


def build_reference_entry(
    board_id: int, method: str, description: str, **fields: Any
) -> Submission:
    return Submission(
        board_id=board_id,
        method=method,
        description=description,
        paper_url="",
        code_url="",
        visibility="public",
        is_eligible=True,
        checkpoint=bool(fields["files"]),
        **fields,
    )


def ensure_baseline_entries(site: Site, benchmark: Benchmark) -> Board:
    """Return the board of `benchmark`, creating it and its parameter-free entries on first use.

    Importing a benchmark needs no database, so call this where a request or command resolves one.
    """
    board = find_board(site, benchmark) or create_board(site, benchmark)
    if board.has_parameter_free_baselines:
        return board
    _add_parameter_free_baselines(site, benchmark, board)
    return get_board(site, benchmark)


def _add_parameter_free_baselines(site: Site, benchmark: Benchmark, board: Board) -> None:
    """Add the entries to `board` exactly once, even if several processes call this concurrently.

    They are scored inline, unless the benchmark is large or damaged.
    """
    is_inline = benchmark.window_counts["test"] <= _MAX_INLINE_WINDOWS
    try:
        outcomes = {
            name: run_parameter_free_baseline(benchmark, name)
            for name in PARAMETER_FREE_BASELINES
            if is_inline
        }
    except DamagedBenchmark:
        is_inline = False
    site.storage.ensure_root()
    set_flag = (
        update(Board)
        .where(Board.id == board.id, ~Board.has_parameter_free_baselines)
        .values(has_parameter_free_baselines=True, revision=Board.revision + 1)
    )
    with site.begin_transaction() as session:
        if (revision := session.scalar(set_flag.returning(Board.revision))) is None:
            return
        for name in PARAMETER_FREE_BASELINES:
            entry = build_reference_entry(board.id, name, _DESCRIPTION, storage_key="", files=[])
            session.add(entry)
            session.flush()
            if not is_inline:
                enqueue_job(session, "scoring", entry.id, SCORE_QUEUE)
                continue
            result, cost = outcomes[name]
            entry.status, entry.verified, entry.revision = "done", True, revision
            evaluation, private = build_evaluations(entry, [result], [cost])
            add_evaluations(session, evaluation, private)
            enqueue_job(session, "analysis", evaluation.id, SCORE_QUEUE)


def run_parameter_free_baseline(benchmark: Benchmark, name: str) -> tuple[Result, Cost]:
    verify_ground_truth(benchmark)
    started_at = time.perf_counter()
    predictions = [
        predict_parameter_free(name, benchmark.protocol, scene.observed[:64])
        for scene in benchmark.scenes.values()
    ]
    ms_per_window = 1000 * (time.perf_counter() - started_at) / sum(map(len, predictions))
    cost = Cost(
        architecture=name,
        parameters=0,
        multiply_accumulates=0,
        ms_per_window=ms_per_window,
        device="cpu",
    )
    return score_parameter_free(benchmark, name), cost
