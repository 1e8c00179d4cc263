"""Add code submissions, and a board's required level, hidden inputs and resource limits."""

import sqlalchemy as sa
from alembic import op

revision = "f4c81b7e20d9"
down_revision = "c3d81f5a92e7"

_FLAGS = (
    ("submissions", "is_code"),
    ("submissions", "reproduced"),
    ("users", "can_submit_code"),
    ("boards", "inputs_hidden"),
)
_INTEGER_LIMITS = (
    *("memory_mb", "device_memory_mb", "thread_count", "disk_mb", "log_kb"),
    *("training_minutes", "training_budget_minutes"),
)


def upgrade() -> None:
    for table, name in _FLAGS:
        op.add_column(
            table, sa.Column(name, sa.Boolean(), server_default=sa.false(), nullable=False)
        )
    op.add_column("boards", sa.Column("seconds_per_window", sa.Double(), nullable=True))
    for name in _INTEGER_LIMITS:
        op.add_column("boards", sa.Column(name, sa.Integer(), nullable=True))
    op.add_column(
        "boards",
        sa.Column("required_level", sa.String(), server_default="predictions", nullable=False),
    )
    op.execute("UPDATE boards SET required_level = 'verified' WHERE verified_only")
    op.drop_column("boards", "verified_only")
