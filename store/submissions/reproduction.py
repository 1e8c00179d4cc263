"""Accepts a submission whose code the site trains, and queues its run."""

import io
from collections.abc import Callable, Sequence

from sqlalchemy.orm import Session

from motionboard.evaluator.formats.code_package import open_package
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.store.boards.service import load_board_benchmark
from motionboard.store.challenges.data_access import get_access
from motionboard.store.challenges.participants import compute_participant_key
from motionboard.store.challenges.training_budget import get_training_budget
from motionboard.store.errors import Forbidden, QuotaExceeded
from motionboard.store.jobs import queue as job_queue
from motionboard.store.site import Site
from motionboard.store.tables import TRAIN_QUEUE, Board, Run, Submission, User


def authorize_reproduction(site: Site, user: User, board: Board) -> None:
    """Raise unless `board` has training data that `user` may read, and `user` has budget left."""
    load_board_benchmark(site, board).check_trainable()
    if not get_access(site, user, board).motion:
        raise Forbidden(
            f"The motion of {board.name} is licensed, and training code could print it. To be "
            f"allowed it, ask {site.settings.contact_text}."
        )
    if (budget := get_training_budget(site, user, board)) and not budget.left_minutes:
        raise QuotaExceeded(budget.describe_exhaustion(board))


def commit_reproduction(
    site: Site,
    submission: Submission,
    files: Sequence[NamedFile],
    seed_count: int,
    prepare: Callable[[Session], bool],
) -> bool:
    """Insert `submission`, its run and the run's job, unless `prepare` returns False.

    Only the package in `files` is kept. The upload may also have hidden files, such as `.env`.
    """
    with open_package(files) as package:
        assert package
        package.write_archive(archive := io.BytesIO())
        source_hash = package.compute_hash()
    submission.reproduced, submission.files = True, []
    site.storage.ensure_root()
    with site.begin_transaction() as session:
        if not prepare(session):
            return False
        run = Run(
            board_id=submission.board_id,
            started_by_id=submission.owner_id,
            participant_key=compute_participant_key(submission.owner_id, submission.team_id),
            model=Run.CODE_MODEL,
            settings={},
            seeds=list(range(seed_count)),
            storage_key=submission.storage_key,
            source_hash=source_hash,
            source_archive=archive.getvalue(),
            submission=submission,
        )
        session.add(run)
        session.flush()
        job_queue.enqueue_job(session, "training", run.id, TRAIN_QUEUE)
    job_queue.notify_workers(site, TRAIN_QUEUE)
    return True
