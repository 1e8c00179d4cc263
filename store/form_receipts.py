"""Records which forms have been posted, so that all web processes recognise a repeated post."""

from datetime import timedelta

from sqlalchemy import delete, select, update

from motionboard.store.site import Site
from motionboard.store.tables import FormReceipt, get_utc_now

_LIFETIME = timedelta(days=30)


def claim_receipt(site: Site, digest: str) -> str | None:
    """Create the receipt `digest` and return None. If it exists, return its `response`."""
    statement = site.build_insert(FormReceipt).values(digest=digest).on_conflict_do_nothing()
    with site.begin_transaction() as session:
        if session.scalar(statement.returning(FormReceipt.digest)):
            return None
        return session.scalar(select(FormReceipt.response).filter_by(digest=digest)) or ""


def store_response(site: Site, digest: str, response: str) -> None:
    """Complete the receipt `digest`, and delete the expired receipts."""
    expired = select(FormReceipt.digest).where(FormReceipt.created_at < get_utc_now() - _LIFETIME)
    with site.begin_transaction() as session:
        session.execute(update(FormReceipt).filter_by(digest=digest).values(response=response))
        unlocked = expired.with_for_update(skip_locked=True)
        session.execute(delete(FormReceipt).where(FormReceipt.digest.in_(unlocked)))


def delete_receipt(site: Site, digest: str) -> None:
    with site.begin_transaction() as session:
        session.execute(delete(FormReceipt).filter_by(digest=digest))
