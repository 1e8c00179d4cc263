"""Add steering and scoring progress."""

import sqlalchemy as sa
from alembic import op

revision = "a99ecd9c5c71"
down_revision = "479c1babc06f"


def upgrade() -> None:
    op.create_table(
        "steerings",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("user_id", sa.Integer(), nullable=False),
        sa.Column("submission_id", sa.Integer(), nullable=False),
        sa.Column("request", sa.JSON(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("error", sa.String(), nullable=True),
        sa.Column("future", sa.LargeBinary(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(
            ["submission_id"], ["submissions.id"], name=op.f("fk_steerings_submission_id")
        ),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name=op.f("fk_steerings_user_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_steerings")),
    )
    with op.batch_alter_table("steerings") as batch_op:
        batch_op.create_index(batch_op.f("ix_steerings_user_id"), ["user_id"], unique=False)

    with op.batch_alter_table("jobs") as batch_op:
        batch_op.add_column(sa.Column("fraction_done", sa.Double(), nullable=True))
