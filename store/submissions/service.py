"""Validates a submission, and commits it together with its job."""

import hashlib
from collections.abc import Callable, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.seeds import Seed, build_duplicate_error, group_seeds
from motionboard.store.accounts.users import lock_account
from motionboard.store.boards.phases import get_phase
from motionboard.store.challenges.data_access import require_submit_permission
from motionboard.store.challenges.participants import get_participant, lock_team
from motionboard.store.challenges.quota import check_quota
from motionboard.store.challenges.runtime import may_submit_code
from motionboard.store.errors import Forbidden, InvalidInput, QuotaExceeded
from motionboard.store.evaluations.baselines import ensure_baseline_entries, validate_method_name
from motionboard.store.jobs import queue as job_queue
from motionboard.store.site import Site
from motionboard.store.submissions import staging
from motionboard.store.submissions.admission import record_refusals, validate_files
from motionboard.store.submissions.reproduction import commit_reproduction
from motionboard.store.tables import (
    INFER_QUEUE,
    SCORE_QUEUE,
    Board,
    Submission,
    User,
    get_utc_now,
)
from motionboard.store.validation import Details, Edits

# Scoring time depends on the benchmark's size, not on the size of a compressed upload.
_SHORT_JOB_MAX_BYTES = 10**9


def authorize_submission(
    site: Site, owner: User, benchmark: Benchmark, key: str | None = None
) -> Board:
    """Check permission and quota before any file is received, and return the board."""
    board = ensure_baseline_entries(site, benchmark)
    with site.open_read_session() as session:
        try:
            require_submit_permission(site, session, owner, board)
            check_quota(
                session, site.settings, owner, get_participant(session, owner, board.id), board
            )
        except Forbidden, QuotaExceeded:
            # The first attempt of this request may have used up the quota or just met the deadline.
            if not (key and _find_by_request_key(session, owner, _compute_digest(key))):
                raise
    return board


def accept_submission(
    site: Site,
    owner: User,
    benchmark: Benchmark,
    board: Board,
    details: Details,
    upload: staging.Upload,
    key: str | None = None,
) -> Submission:
    """Queue a received upload. Once this returns, the job survives any restart.

    Repeating the upload with the same idempotency `key` returns the same submission.
    """
    # The deadline applies to the end of the upload, however long storing the files takes.
    received_at = get_utc_now()
    if not upload.files:
        raise InvalidInput(
            "No file was sent. Attach the predictions, checkpoint or code in the field `files`."
        )
    validate_method_name(benchmark, details.method)
    kind = validate_files(site, owner, benchmark, board, upload.files, details)
    if details.seeds:
        with record_refusals(site, owner, board):
            _number_seeds(upload)
    content_digest = _compute_digest(board.id, details.model_dump(), upload.records)
    request_key = key and _compute_digest(key) + content_digest
    submission = Submission(
        board_id=board.id,
        owner_id=owner.id,
        **details.model_dump(include={"method", "anonymous", *Edits.model_fields}),
        visibility="private" if details.private else "public",
        storage_key=upload.key,
        files=upload.records,
        checkpoint=kind != "predictions",
        is_code=kind == "code",
        by_admin=owner.is_admin,
        mail_pending=owner.wants_mail,
        request_key=request_key,
    )

    def authorize(session: Session) -> bool:
        lock_account(session, owner)
        if request_key and _find_by_request_key(session, owner, request_key):
            return False
        # An admin may have revoked the permission during the upload.
        if kind == "code" and not may_submit_code(session.get_one(User, owner.id)):
            raise Forbidden(f"The permission of {owner.name} to submit code has been revoked.")
        # The board is read again under a shared lock, since an admin may be changing its rules.
        locked = session.get_one(Board, board.id, with_for_update={"read": True})
        participant = lock_team(session, owner, board.id)
        require_submit_permission(site, session, owner, locked, received_at)
        submission.extra = check_quota(session, site.settings, owner, participant, locked)
        submission.is_eligible = not details.private and get_phase(locked, received_at) != "closed"
        submission.team_id, submission.created_at = participant.team_id, received_at
        return True

    is_short = kind == "predictions" and benchmark.size_limit <= _SHORT_JOB_MAX_BYTES
    if details.reproduce:
        is_new = commit_reproduction(site, submission, upload.files, details.seed_count, authorize)
    else:
        is_new = commit_submission(site, submission, upload, authorize, is_short=is_short)
    if is_new:
        return submission
    with site.open_read_session() as session:
        original = _find_by_request_key(session, owner, request_key or "")
    assert original
    return original


def commit_submission(
    site: Site,
    submission: Submission,
    upload: staging.Upload,
    prepare: Callable[[Session], bool],
    *,
    is_short: bool = False,
) -> bool:
    """Store the files of `upload`, and then insert `submission` and its job in one transaction.

    `prepare` runs first in that transaction, to take the caller's locks and repeat its checks.
    If it returns False, so does this function, and `upload` deletes the files on exit.
    """
    queue = INFER_QUEUE if submission.checkpoint else SCORE_QUEUE
    upload.store_files()
    with site.begin_transaction() as session:
        if not prepare(session):
            return False
        session.add(submission)
        session.flush()
        upload.commit_files(session)
        job_queue.enqueue_job(session, "scoring", submission.id, queue, is_short=is_short)
    job_queue.notify_workers(site, queue)
    return True


def _number_seeds(upload: staging.Upload) -> None:
    """Write each file's seed number to its record. Raise `Refusal` if two seeds are identical."""
    records = {file.path: record for file, record in zip(upload.files, upload.records, strict=True)}
    seeds_by_digests: dict[frozenset[str], Seed] = {}
    for number, seed in enumerate(group_seeds(upload.files), 1):
        digests = frozenset(records[file.path]["sha256"] for file in seed.files)
        if (earlier := seeds_by_digests.setdefault(digests, seed)) is not seed:
            raise build_duplicate_error(earlier, seed, "content")
        for file in seed.files:
            records[file.path]["seed"] = number


def submit_files(
    site: Site, owner: User, benchmark: Benchmark, details: Details, files: Sequence[NamedFile]
) -> Submission:
    """Submit files that are on this machine."""
    board = authorize_submission(site, owner, benchmark)
    with staging.Upload(site, benchmark) as upload:
        for file in files:
            upload.copy_file(file)
        return accept_submission(site, owner, benchmark, board, details, upload)


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _find_by_request_key(session: Session, owner: User, key_prefix: str) -> Submission | None:
    conditions = Submission.owner_id == owner.id, Submission.request_key.startswith(key_prefix)
    return session.scalar(select(Submission).where(*conditions).limit(1))
