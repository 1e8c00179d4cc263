"""Loads benchmarks, and reads, locks and updates their rows in `boards`.

docs/architecture.md gives the order in which transactions lock rows, under "Lock order".
"""

from contextlib import suppress

from sqlalchemy import ColumnElement, bindparam, select, update
from sqlalchemy.orm import Session

from motionboard.evaluator.benchmark import Benchmark, list_benchmark_names, open_benchmark
from motionboard.evaluator.errors import DamagedBenchmark, MotionboardError, NotFound
from motionboard.evaluator.integrity import verify_ground_truth
from motionboard.store import audit
from motionboard.store.files import benchmark_sync
from motionboard.store.site import Site
from motionboard.store.storage.base import LivenessCallback
from motionboard.store.tables import PENDING, Board, DatasetImport, Submission

# Built once, since building a statement takes longer than running it.
_REVISIONS = select(Board.id, Board.revision)
_BOARD = select(Board).where(Board.name == bindparam("name"), Board.data_hash == bindparam("hash"))
_UPDATE_BOARD = update(Board).where(Board.id == bindparam("board"))
# An UPDATE, since SQLite ignores FOR UPDATE.
_LOCK_BOARD = _UPDATE_BOARD.values(revision=Board.revision)
_INCREMENT_REVISION = _UPDATE_BOARD.values(revision=Board.revision + 1).returning(Board.revision)
UPDATE_SUBMISSION = update(Submission).where(Submission.id == bindparam("submission"))


def list_benchmarks(site: Site) -> list[Benchmark]:
    """Return the readable benchmarks in this home. A bucket's are fetched in the background."""
    benchmarks = []
    for name in list_benchmark_names(site.home):
        with suppress(MotionboardError):
            benchmarks.append(open_benchmark(site.home, name))
    return benchmarks


def find_benchmark_errors(site: Site) -> dict[str, MotionboardError]:
    """Return, by name, why each benchmark in this home that cannot be scored is unusable."""
    errors = {}
    for name in list_benchmark_names(site.home):
        try:
            verify_ground_truth(open_benchmark(site.home, name))
        except MotionboardError as error:
            errors[name] = error
    return errors


def load_benchmark(site: Site, name: str) -> Benchmark:
    """Open the benchmark `name`, first downloading it from the bucket if this home lacks it."""
    with suppress(NotFound):
        return open_benchmark(site.home, name)
    benchmark_sync.sync_benchmark(site, name)
    return open_benchmark(site.home, name)


def find_board(site: Site, benchmark: Benchmark) -> Board | None:
    parameters = {"name": benchmark.directory.name, "hash": benchmark.data_hash}
    with site.open_read_session() as session:
        board: Board | None = session.scalar(_BOARD, parameters)
    return board


def get_board(site: Site, benchmark: Benchmark) -> Board:
    """Return the board of `benchmark`, which `ensure_baseline_entries` must have created."""
    if board := find_board(site, benchmark):
        return board
    raise NotFound(f"The benchmark {benchmark.name} has no leaderboard yet. Try again.")


def create_board(site: Site, benchmark: Benchmark) -> Board:
    """Insert the board of `benchmark`, unless another process has done so, and return it."""
    # Another process may have deleted the benchmark, or the bucket's original of this copy.
    benchmark_sync.sync_benchmark(site, benchmark.name)
    if not benchmark.directory.exists():
        raise NotFound(f"The benchmark {benchmark.name} has been deleted.")
    is_unlicensed = benchmark.origin == "synthetic"
    statement = site.build_insert(Board).values(
        name=benchmark.name,
        data_hash=benchmark.data_hash,
        motion_open=is_unlicensed,
        futures_open=is_unlicensed,
        entry_restricted=benchmark.private is not None,
    )
    with site.begin_transaction() as session:
        is_new = session.scalar(statement.on_conflict_do_nothing().returning(Board.id))
        # An import's job logs its admin. The command has no database, so it is logged here.
        is_job = DatasetImport.data_hash == benchmark.data_hash, DatasetImport.status.in_(PENDING)
        if is_new and not session.scalar(select(DatasetImport.id).where(*is_job).limit(1)):
            detail = f"data hash {benchmark.data_hash[:12]}"
            audit.record_event(session, None, "add benchmark", benchmark.name, detail)
    return get_board(site, benchmark)


def load_board_benchmark(
    site: Site, board: Board, report_liveness: LivenessCallback = lambda: None
) -> Benchmark:
    with suppress(NotFound):
        if (benchmark := open_benchmark(site.home, board.name)).data_hash == board.data_hash:
            return benchmark
    benchmark_sync.sync_benchmark(site, board.name, report_liveness)
    benchmark = open_benchmark(site.home, board.name)
    if benchmark.data_hash != board.data_hash:
        raise NotFound(f"The data that {board.name} had at the time has since been removed.")
    return benchmark


def load_verified_benchmark(
    site: Site, board: Board, report_liveness: LivenessCallback = lambda: None
) -> Benchmark:
    """Return the benchmark of `board` with its ground truth verified, or raise `DamagedBenchmark`.

    A damaged copy of a bucket's benchmark is first fetched again.
    """
    try:
        verify_ground_truth(benchmark := load_board_benchmark(site, board, report_liveness))
    except DamagedBenchmark:
        benchmark_sync.repair_benchmark(site, board.name, report_liveness)
        verify_ground_truth(benchmark := load_board_benchmark(site, board, report_liveness))
    return benchmark


def get_revisions(site: Site) -> dict[int, int]:
    with site.open_read_session() as session:
        return dict(session.execute(_REVISIONS).all())


def lock_board(session: Session, board_id: int) -> None:
    """Lock the board until the transaction ends. Call this before locking any row on the board."""
    session.connection().execute(_LOCK_BOARD, {"board": board_id})


def increment_revision(session: Session, board_id: int) -> int:
    """Return the board's new revision. The board's row stays locked until the transaction ends."""
    revision: int = (
        session.connection().execute(_INCREMENT_REVISION, {"board": board_id}).scalar_one()
    )
    return revision


def mark_changed(session: Session, submission: Submission, **values: object) -> None:
    """Update `submission` with `values` and a new revision. The board's row lock orders changes."""
    revision = increment_revision(session, submission.board_id)
    change = {"submission": submission.id, "revision": revision, **values}
    session.connection().execute(UPDATE_SUBMISSION, change)


def update_entries(
    session: Session, board_id: int, condition: ColumnElement[bool], **values: object
) -> list[int]:
    """Update the matching entries with `values` and a new revision, and return their ids."""
    values["revision"] = increment_revision(session, board_id)
    change = update(Submission).where(Submission.board_id == board_id, condition).values(values)
    return sorted(session.scalars(change.returning(Submission.id)))
