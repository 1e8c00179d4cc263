"""Add loose files, and mark the earlier failures whose files a sweep must keep."""

import sqlalchemy as sa
from alembic import op

revision = "c41f7d0a52be"
down_revision = "9818198dac98"


def upgrade() -> None:
    op.create_table(
        "loose_files",
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("held_until", sa.DateTime(timezone=True), nullable=True),
        sa.Column("database", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("key", name=op.f("pk_loose_files")),
    )
    op.execute(
        "UPDATE submissions SET server_fault = true "
        "WHERE status = 'failed' AND error LIKE 'Scoring was interrupted%'"
    )
