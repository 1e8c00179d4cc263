"""Add each board's title, description, late entries, archiving and deletion, and site settings."""

import sqlalchemy as sa
from alembic import op

revision = "e6a03b9d5f18"
down_revision = "d82f4a6c1e57"


def upgrade() -> None:
    for name in "title", "description":
        op.add_column("boards", sa.Column(name, sa.String(), server_default="", nullable=False))
    for name in "accepts_late_entries", "archived":
        op.add_column(
            "boards", sa.Column(name, sa.Boolean(), server_default=sa.false(), nullable=False)
        )
    op.add_column("boards", sa.Column("deleted_at", sa.DateTime(timezone=True)))
    op.create_table(
        "site_settings",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("value", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_site_settings")),
    )
