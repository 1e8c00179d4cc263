"""Add the receipts of posted forms."""

import sqlalchemy as sa
from alembic import op

revision = "d82f4a6c1e57"
down_revision = "b3e95d1c7a46"


def upgrade() -> None:
    op.create_table(
        "form_receipts",
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("response", sa.String(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_form_receipts")),
    )
    op.create_index(op.f("ix_form_receipts_created_at"), "form_receipts", ["created_at"])
