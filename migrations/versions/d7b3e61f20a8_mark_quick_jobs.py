"""Mark quick jobs."""

import sqlalchemy as sa
from alembic import op

revision = "d7b3e61f20a8"
down_revision = "c41f7d0a52be"


def upgrade() -> None:
    op.add_column(
        "jobs", sa.Column("quick", sa.Boolean(), server_default=sa.false(), nullable=False)
    )
