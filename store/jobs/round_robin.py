"""Orders the training queue round-robin, so that one participant's runs cannot delay another's.

The participant whose latest attempt began longest ago is next, with its oldest job.
"""

from collections import Counter

from sqlalchemy import func, select
from sqlalchemy.orm import Session, aliased

from motionboard.store.tables import Job, Run

_OWN_RUN, _PEER_RUN = aliased(Run), aliased(Run)

ROUND_ROBIN_ORDER = (
    select(func.max(_PEER_RUN.leased_at))
    .select_from(_OWN_RUN)
    .join(_PEER_RUN, _PEER_RUN.participant_key == _OWN_RUN.participant_key)
    .where(_OWN_RUN.id == Job.run_id)
    .correlate(Job)
    .scalar_subquery()
    .asc()
    .nulls_first()
)


def get_training_position(session: Session, job: Job) -> int:
    """Return the position of the waiting training `job`, where 1 is next."""
    waiting = select(Job.id, Run.participant_key).join(Run, Run.id == Job.run_id)
    waiting = waiting.where(Job.lease_token.is_(None)).order_by(ROUND_ROBIN_ORDER, Job.id)
    job_counts: Counter[int] = Counter()
    rounds: dict[int, int] = {}
    for job_id, participant_key in session.execute(waiting):
        job_counts[participant_key] += 1
        rounds[job_id] = job_counts[participant_key]
    order = sorted(rounds, key=rounds.__getitem__)
    return order.index(job.id) + 1 if job.id in rounds else 1
