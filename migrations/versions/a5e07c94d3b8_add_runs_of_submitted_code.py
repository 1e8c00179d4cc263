"""Add training runs of submitted code, with their source, training time and log."""

import sqlalchemy as sa
from alembic import op

revision = "a5e07c94d3b8"
down_revision = "f4c81b7e20d9"


def upgrade() -> None:
    for column in (
        sa.Column("source_hash", sa.String(), nullable=True),
        sa.Column("source_archive", sa.LargeBinary(), nullable=True),
        sa.Column("participant_key", sa.Integer(), server_default="0", nullable=False),
        sa.Column("leased_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("finished_seconds", sa.Double(), server_default="0", nullable=False),
        sa.Column("attempt_seconds", sa.Double(), server_default="0", nullable=False),
    ):
        op.add_column("runs", column)
    op.create_index("ix_runs_participant_key_leased_at", "runs", ["participant_key", "leased_at"])
    op.create_table(
        "log_chunks",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("start_offset", sa.BigInteger(), nullable=False),
        sa.Column("text", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="fk_log_chunks_run_id"),
        sa.PrimaryKeyConstraint("run_id", "start_offset", name="pk_log_chunks"),
    )
