"""Add a token's parent, a deleted account's successor and a board's entry restriction."""

import sqlalchemy as sa
from alembic import op

revision = "b6f08d3a71c4"
down_revision = "e2a94c7b1f36"


def upgrade() -> None:
    op.add_column("tokens", sa.Column("parent_id", sa.Integer(), nullable=True))
    op.add_column("users", sa.Column("former_name_digest", sa.String(), nullable=True))
    op.add_column("users", sa.Column("successor_id", sa.Integer(), nullable=True))
    op.create_index("ix_users_former_name_digest", "users", ["former_name_digest"])
    op.create_index("ix_users_successor_id", "users", ["successor_id"])
    # Existing boards are not restricted, so a running challenge keeps accepting submissions.
    op.add_column(
        "boards",
        sa.Column("entry_restricted", sa.Boolean(), server_default=sa.false(), nullable=False),
    )
