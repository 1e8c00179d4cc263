"""Requests to move a predicted future along its model's learned directions.

A request is not a job and is never retried: if it times out, the caller sends another.
"""

from collections.abc import Collection
from datetime import timedelta
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import delete, select, update
from sqlalchemy.orm import joinedload

from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.store.accounts.users import lock_account
from motionboard.store.boards.service import load_board_benchmark, lock_board
from motionboard.store.errors import InvalidInput, QuotaExceeded
from motionboard.store.jobs import queue as job_queue
from motionboard.store.leaderboard.comparison import load_selected_entries
from motionboard.store.leaderboard.viewer import WindowViewer
from motionboard.store.site import Site
from motionboard.store.tables import INFER_QUEUE, PENDING, Steering, Submission, User, get_utc_now
from motionboard.store.validation import replace_unprintable

CONSUMER_NAME = "steer"
REQUEST_TIMEOUT = timedelta(seconds=30)

_PERIOD = timedelta(minutes=1)
_MAX_PENDING = 4


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid")

    scene: str = Field(description="As the viewer's list of windows has it")
    index: int = Field(description="The window's position among the inputs")
    sample: int = Field(ge=0, description="Which of its futures, counted from 0")
    offsets: list[Annotated[float, Field(ge=-10, le=10)]] = Field(
        description="Along each direction, in standard deviations over the window's futures. "
        "Those left out at the end are 0."
    )


def create_request(site: Site, user: User, submission: Submission, request: Request) -> int:
    benchmark = load_board_benchmark(site, submission.board)
    [entry] = entries = load_selected_entries(site, user, benchmark, [submission.id], min_count=1)
    window_viewer = WindowViewer(site, user, benchmark, entries)
    if not entry.directions:
        raise InvalidInput(
            "Only a model with learned directions that this site ran can be steered."
        )
    if request.sample >= benchmark.protocol.samples:
        raise InvalidInput(
            f"sample: the futures are numbered 0 to {benchmark.protocol.samples - 1}."
        )
    if len(request.offsets) > entry.directions:
        raise InvalidInput(f"offsets: the model has only {entry.directions} directions.")
    scene = window_viewer.get_window_scene(request.scene, request.index)
    offsets = request.offsets + [0] * (entry.directions - len(request.offsets))
    stored_request = request.model_dump() | {"scene": scene.name, "offsets": offsets}
    steering = Steering(user_id=user.id, submission_id=submission.id, request=stored_request)
    is_owned, limit = Steering.user_id == user.id, site.settings.steers_per_minute
    with site.begin_transaction() as session:
        lock_account(session, user)
        lock_board(session, submission.board_id)
        session.execute(
            delete(Steering).where(is_owned, Steering.created_at < get_utc_now() - _PERIOD)
        )
        recent = session.scalars(select(Steering.status).where(is_owned)).all()
        if len(recent) >= limit or sum(status in PENDING for status in recent) >= _MAX_PENDING:
            raise QuotaExceeded(
                f"An account may steer {limit} times a minute, {_MAX_PENDING} at a time. Wait a "
                "moment."
            )
        session.add(steering)
    job_queue.notify_workers(site, INFER_QUEUE, CONSUMER_NAME)
    return steering.id


def find_pending_requests(site: Site, steering_ids: Collection[int]) -> set[int]:
    query = select(Steering.id).where(Steering.id.in_(steering_ids), Steering.status.in_(PENDING))
    with site.open_read_session() as session:
        return set(session.scalars(query))


def consume_result(site: Site, protocol: Protocol, steering_id: int) -> Floats | None:
    """End the request and return its (frames, skeleton joints, 3) motion, or None if unanswered."""
    with site.begin_transaction() as session:
        steering = session.get_one(Steering, steering_id)
        future, error = steering.future, steering.error
        finish = update(Steering).where(Steering.id == steering_id)
        session.execute(finish.values(status="done", future=None))
    if error:
        raise InvalidInput(error)
    if future is None:
        return None
    motion: Floats = protocol.to_full_skeleton(
        np.frombuffer(future, "<f4").reshape(1, protocol.future, -1, 3)
    )[0, 0]
    return motion


def acquire_next_request(site: Site) -> Steering | None:
    is_waiting = Steering.status == "queued", Steering.created_at > get_utc_now() - REQUEST_TIMEOUT
    oldest = select(Steering).where(*is_waiting).order_by(Steering.id).limit(1)
    with site.open_read_session() as session:
        while steering := session.scalar(oldest.options(joinedload(Steering.submission))):
            acquire = update(Steering).where(Steering.id == steering.id, *is_waiting)
            acquire = acquire.values(status="running")
            if session.scalar(acquire.returning(Steering.id)):
                return steering
    return None


def record_result(site: Site, steering: Steering, outcome: Floats | str) -> None:
    """Store `outcome`, which is the steered future or an error message."""
    values = (
        {"error": replace_unprintable(outcome)}
        if isinstance(outcome, str)
        else {"future": outcome.astype("<f4").tobytes()}
    )
    # SQLite may reuse a deleted request's id, so the creation time must match too.
    is_same = Steering.id == steering.id, Steering.created_at == steering.created_at
    with site.begin_transaction() as session:
        finish = update(Steering).where(*is_same, Steering.status == "running")
        session.execute(finish.values(status="done", **values))
