"""Emails the outcome of each submission to its owner."""

from contextlib import suppress
from datetime import timedelta

from sqlalchemy import bindparam, delete, select, update

from motionboard.evaluator.errors import DamagedBenchmark, NotFound
from motionboard.evaluator.protocol import OVERALL
from motionboard.store import mail
from motionboard.store.boards.service import load_board_benchmark
from motionboard.store.evaluations.service import IS_PRIVATE
from motionboard.store.site import Site
from motionboard.store.tables import (
    PENDING,
    Evaluation,
    PendingNotification,
    Submission,
    get_utc_now,
)

MAX_NOTIFICATION_AGE = timedelta(days=3)

# RFC 5321 section 4.5.3.2.6: a client that gives up sooner causes duplicates.
_DATA_TIMEOUT = timedelta(minutes=10)
# Longer than an attempt can take (DATA has two replies), so that no second worker begins one.
_LEASE_DURATION = 3 * _DATA_TIMEOUT
_MIN_RETRY_DELAY = timedelta(minutes=3)
_MAX_RETRY_DELAY = timedelta(hours=1)
_BATCH_SIZE = 100

_IS_MAIL_PENDING = Submission.mail_pending == True, Submission.status.not_in(PENDING)  # noqa: E712 (for its index)
# Built once, since building a statement takes longer than running it.
_FINISHED_SUBMISSIONS = select(Submission.id).where(*_IS_MAIL_PENDING).limit(_BATCH_SIZE)
_DUE_NOTIFICATIONS = (
    select(PendingNotification)
    .where(PendingNotification.due_at <= bindparam("now"))
    .order_by(PendingNotification.due_at)
    .limit(_BATCH_SIZE)
)


def send_due_notifications(site: Site) -> None:
    """Send the due notifications, blocking on the SMTP server.

    Workers may call this concurrently.
    """
    if not site.settings.smtp_url:
        return
    _enqueue_notifications(site)
    with site.open_read_session() as session:
        due = session.scalars(_DUE_NOTIFICATIONS, {"now": get_utc_now()}).all()
    for notification in due:
        if not _acquire_lease(site, notification):
            continue
        try:
            with suppress(mail.MailRefused):
                _send_notification(site, notification)
        except mail.MailDelayed:
            _schedule_retry(site, notification)
            return
        with site.begin_transaction() as session:
            session.execute(
                delete(PendingNotification).filter_by(submission_id=notification.submission_id)
            )


def _enqueue_notifications(site: Site) -> None:
    with site.open_read_session() as session:
        finished_ids = session.scalars(_FINISHED_SUBMISSIONS).all()
    for submission_id in finished_ids:
        clear_flag = update(Submission).where(Submission.id == submission_id, *_IS_MAIL_PENDING)
        with site.begin_transaction() as session:
            if session.scalar(clear_flag.values(mail_pending=False).returning(Submission.id)):
                session.merge(PendingNotification(submission_id=submission_id))


def _acquire_lease(site: Site, notification: PendingNotification) -> bool:
    """Lease `notification`. If this worker dies, another retries when the lease expires."""
    is_unleased = (
        PendingNotification.submission_id == notification.submission_id,
        PendingNotification.due_at == notification.due_at,
    )
    lease_end = get_utc_now() + _LEASE_DURATION
    lease = update(PendingNotification).where(*is_unleased).values(due_at=lease_end)
    with site.begin_transaction() as session:
        return session.scalar(lease.returning(PendingNotification.submission_id)) is not None


def _schedule_retry(site: Site, notification: PendingNotification) -> None:
    delay = min(max(get_utc_now() - notification.created_at, _MIN_RETRY_DELAY), _MAX_RETRY_DELAY)
    retry = update(PendingNotification).filter_by(submission_id=notification.submission_id)
    with site.begin_transaction() as session:
        session.execute(retry.values(due_at=get_utc_now() + delay))


def _send_notification(site: Site, notification: PendingNotification) -> None:
    with site.open_read_session() as session:
        submission = session.get_one(Submission, notification.submission_id)
    owner, board = submission.owner, submission.board.name
    if not (owner and owner.email and owner.wants_mail) or owner.suspended:
        return
    is_expired = get_utc_now() - notification.created_at > MAX_NOTIFICATION_AGE
    if submission.status not in ("done", "failed") or is_expired:
        return
    is_done = submission.status == "done"
    outcome = "is scored" if is_done else "has failed"
    paragraphs = (
        f'Your submission "{submission.method}" to {board} {outcome}.',
        _format_ranking_score(site, submission) if is_done else submission.error,
        site.settings.build_url(f"/submissions/{submission.id}"),
        f"To stop these mails: {site.settings.build_url('/account#mail')}",
    )
    subject = f"Submission {submission.id} to {board} {outcome}"
    text = "\n\n".join(filter(None, paragraphs))
    mail.send_mail(site, owner.email, subject, text, _DATA_TIMEOUT.total_seconds())


def _format_ranking_score(site: Site, submission: Submission) -> str | None:
    """Format the score that the board ranks by, on the public partition only."""
    public = Evaluation.submission_id == submission.id, ~IS_PRIVATE
    latest = select(Evaluation.scores).where(*public).order_by(Evaluation.id.desc()).limit(1)
    with site.open_read_session() as session:
        scores = session.scalar(latest) or {}
    with suppress(DamagedBenchmark, NotFound):
        column = load_board_benchmark(site, submission.board).protocol.ranking
        if (value := column.get_value(scores.get(OVERALL, {}))) is not None:
            return (
                f"{column.title}: {column.metric.format_value(value)} {column.metric.unit}".strip()
            )
    return None
