"""Implements rate limits. Counters are in the database, so all web processes share them.

An attempt is counted before it is made, so concurrent attempts cannot exceed a limit.
"""

import ipaddress
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import case, delete, select, update

from motionboard.store.accounts.tokens import hash_secret
from motionboard.store.errors import QuotaExceeded
from motionboard.store.site import Site
from motionboard.store.tables import RateLimitCounter, get_utc_now

_CLEANUP_BATCH_SIZE = 100


@dataclass(frozen=True)
class RateLimit:
    max_count: int
    minutes: int
    description: str
    """This text completes the message "There have been too many ..."."""


CounterKey = tuple[RateLimit, str]
"""A counter is identified by its limit and its subject, such as an account or a network."""


class RateLimitExceeded(QuotaExceeded):
    def __init__(self, limit: RateLimit, ends_at: datetime) -> None:
        seconds = max(1, math.ceil((ends_at - get_utc_now()).total_seconds()))
        minutes = math.ceil(seconds / 60)
        super().__init__(
            f"There have been too many {limit.description}. "
            f"Try again in {minutes} minute{'s' if minutes > 1 else ''}."
        )
        self.headers = {"Retry-After": str(seconds)}


def get_client_network(address: str) -> str:
    """Return the rate limit subject of `address`: its /64 network for IPv6, otherwise itself."""
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped or ipaddress.IPv6Network((int(parsed), 64), strict=False))


def consume_attempt(site: Site, *counters: CounterKey) -> dict[str, datetime]:
    """Increment all `counters`, or none if one is exceeded. Return when each period ends."""
    limits = {hash_secret(f"{limit.description}\n{subject}"): limit for limit, subject in counters}
    expired, periods, exceeded = RateLimitCounter.ends_at <= get_utc_now(), {}, []
    with site.begin_transaction() as session:
        # Rows are locked in sorted order to prevent deadlocks.
        for key, limit in sorted(limits.items()):
            initial = site.build_insert(RateLimitCounter).values(
                digest=key, count=1, ends_at=get_utc_now() + timedelta(minutes=limit.minutes)
            )
            new_count = case((expired, 1), else_=RateLimitCounter.count + 1)
            new_end = case((expired, initial.excluded.ends_at), else_=RateLimitCounter.ends_at)
            on_conflict = {"count": new_count, "ends_at": new_end}
            upsert = initial.on_conflict_do_update(index_elements=["digest"], set_=on_conflict)
            count, periods[key] = session.execute(
                upsert.returning(RateLimitCounter.count, RateLimitCounter.ends_at)
            ).one()
            if count > limit.max_count:
                exceeded.append((limit, periods[key]))
        if exceeded:
            raise RateLimitExceeded(*max(exceeded, key=lambda pair: pair[1]))
        expired_keys = select(RateLimitCounter.digest).where(expired).limit(_CLEANUP_BATCH_SIZE)
        unlocked = expired_keys.with_for_update(skip_locked=True)
        session.execute(delete(RateLimitCounter).where(RateLimitCounter.digest.in_(unlocked)))
    return periods


@contextmanager
def count_failure(site: Site, *counters: CounterKey) -> Iterator[None]:
    """Count an attempt, and undo the count unless the body raises an exception."""
    periods = consume_attempt(site, *counters)
    yield
    with site.begin_transaction() as session:
        for key, ends_at in periods.items():
            same_period = RateLimitCounter.digest == key, RateLimitCounter.ends_at == ends_at
            decrement = update(RateLimitCounter).values(count=RateLimitCounter.count - 1)
            session.execute(decrement.where(*same_period))
