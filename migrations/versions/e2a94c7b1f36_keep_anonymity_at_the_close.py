"""Keep whether an entry was anonymous at the close."""

from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "e2a94c7b1f36"
down_revision = "d7b3e61f20a8"


def upgrade() -> None:
    op.add_column("submissions", sa.Column("anonymous_at_close", sa.Boolean(), nullable=True))
    # The final rankings that have been revealed treated all entries alike, and stay as they are.
    boards = sa.table("boards", sa.column("id"), sa.column("closes_at", sa.DateTime(timezone=True)))
    closed = sa.select(boards.c.id).where(boards.c.closes_at <= datetime.now(UTC))
    entries = sa.table("submissions", sa.column("board_id"), sa.column("anonymous_at_close"))
    revealed = entries.update().where(entries.c.board_id.in_(closed))
    op.execute(revealed.values(anonymous_at_close=sa.false()))
