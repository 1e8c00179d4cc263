"""Add analyses and licences, and queue an analysis of every stored result."""

import sqlalchemy as sa
from alembic import op

revision = "479c1babc06f"
down_revision = "98bae82c80a4"


def upgrade() -> None:
    with op.batch_alter_table("boards") as batch_op:
        batch_op.add_column(sa.Column("licence", sa.String(), server_default="", nullable=False))

    with op.batch_alter_table("evaluations") as batch_op:
        batch_op.add_column(sa.Column("recording_means", sa.LargeBinary(), nullable=True))
        batch_op.add_column(sa.Column("plausibility", sa.JSON(none_as_null=True), nullable=True))
        batch_op.add_column(sa.Column("joint_errors", sa.JSON(none_as_null=True), nullable=True))

    with op.batch_alter_table("jobs") as batch_op:
        batch_op.add_column(sa.Column("evaluation_id", sa.Integer(), nullable=True))
        batch_op.create_unique_constraint(batch_op.f("uq_jobs_evaluation_id"), ["evaluation_id"])
        batch_op.create_foreign_key(
            batch_op.f("fk_jobs_evaluation_id"), "evaluations", ["evaluation_id"], ["id"]
        )

    op.execute(
        """
        INSERT INTO jobs (evaluation_id, queue, attempts)
        SELECT e.id, CASE WHEN s.verified AND s.folder <> '' THEN 'infer' ELSE 'score' END, 0
        FROM evaluations e JOIN submissions s ON s.id = e.submission_id
        ORDER BY e.id DESC
        """
    )
