"""Add training runs and reference entries."""

import sqlalchemy as sa
from alembic import op

revision = "98bae82c80a4"
down_revision = "5e3c039f6667"


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("board_id", sa.Integer(), nullable=False),
        sa.Column("started_by_id", sa.Integer(), nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("settings", sa.JSON(), nullable=False),
        sa.Column("seeds", sa.JSON(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("error", sa.String(), nullable=True),
        sa.Column("folder", sa.String(), nullable=False),
        sa.Column("progress", sa.JSON(), nullable=False),
        sa.Column("submission_id", sa.Integer(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["board_id"], ["boards.id"], name=op.f("fk_runs_board_id")),
        sa.ForeignKeyConstraint(
            ["started_by_id"], ["users.id"], name=op.f("fk_runs_started_by_id")
        ),
        sa.ForeignKeyConstraint(
            ["submission_id"], ["submissions.id"], name=op.f("fk_runs_submission_id")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_runs")),
        sa.UniqueConstraint("submission_id", name=op.f("uq_runs_submission_id")),
    )
    with op.batch_alter_table("boards") as batch_op:
        batch_op.add_column(
            sa.Column("has_weightless", sa.Boolean(), server_default=sa.false(), nullable=False)
        )

    with op.batch_alter_table("evaluations") as batch_op:
        batch_op.add_column(sa.Column("scores_by_seed", sa.JSON(none_as_null=True), nullable=True))
        batch_op.add_column(sa.Column("cost", sa.JSON(none_as_null=True), nullable=True))

    with op.batch_alter_table("jobs") as batch_op:
        batch_op.add_column(sa.Column("run_id", sa.Integer(), nullable=True))
        batch_op.alter_column("submission_id", existing_type=sa.INTEGER(), nullable=True)
        batch_op.create_unique_constraint(batch_op.f("uq_jobs_run_id"), ["run_id"])
        batch_op.create_foreign_key(batch_op.f("fk_jobs_run_id"), "runs", ["run_id"], ["id"])

    with op.batch_alter_table("submissions") as batch_op:
        batch_op.alter_column("owner_id", existing_type=sa.INTEGER(), nullable=True)
