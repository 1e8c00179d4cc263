"""Add imports of datasets, and their jobs."""

import sqlalchemy as sa
from alembic import op

revision = "b3e95d1c7a46"
down_revision = "a7d52c9e04b1"


def upgrade() -> None:
    op.create_table(
        "imports",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("started_by_id", sa.Integer(), nullable=False),
        sa.Column("request_key", sa.String(), nullable=True),
        sa.Column("options", sa.JSON(), nullable=False),
        sa.Column("directory", sa.String(), nullable=True),
        sa.Column("files", sa.JSON(), nullable=False),
        sa.Column("storage_key", sa.String(), nullable=True),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("error", sa.String(), nullable=True),
        sa.Column("notes", sa.JSON(), nullable=False),
        sa.Column("preview", sa.JSON(), nullable=True),
        sa.Column("data_hash", sa.String(), nullable=True),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["started_by_id"], ["users.id"], name="fk_imports_started_by_id"),
        sa.PrimaryKeyConstraint("id", name="pk_imports"),
        sa.UniqueConstraint("request_key", name="uq_imports_request_key"),
    )
    with op.batch_alter_table("jobs") as jobs:
        jobs.add_column(sa.Column("import_id", sa.Integer(), nullable=True))
        jobs.create_unique_constraint("uq_jobs_import_id", ["import_id"])
        jobs.create_foreign_key("fk_jobs_import_id", "imports", ["import_id"], ["id"])
