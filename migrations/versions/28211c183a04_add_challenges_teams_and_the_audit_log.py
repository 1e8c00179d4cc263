"""Add challenges, teams, workers and the audit log."""

import sqlalchemy as sa
from alembic import op

revision = "28211c183a04"
down_revision = "a99ecd9c5c71"


def upgrade() -> None:
    op.create_table(
        "audit_events",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("admin", sa.String(), nullable=True),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("subject", sa.String(), nullable=False),
        sa.Column("detail", sa.String(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_audit_events")),
    )
    op.create_table(
        "workers",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("queues", sa.JSON(), nullable=False),
        sa.Column("facts", sa.JSON(), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_workers")),
    )
    op.create_table(
        "extra_scores",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("board_id", sa.Integer(), nullable=False),
        sa.Column("owner_id", sa.Integer(), nullable=False),
        sa.Column("count", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["board_id"], ["boards.id"], name=op.f("fk_extra_scores_board_id")),
        sa.ForeignKeyConstraint(["owner_id"], ["users.id"], name=op.f("fk_extra_scores_owner_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_extra_scores")),
    )
    with op.batch_alter_table("extra_scores") as batch_op:
        batch_op.create_index(batch_op.f("ix_extra_scores_owner_id"), ["owner_id"], unique=False)

    op.create_table(
        "teams",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("board_id", sa.Integer(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("name_key", sa.String(), nullable=False),
        sa.Column("code", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["board_id"], ["boards.id"], name=op.f("fk_teams_board_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_teams")),
        sa.UniqueConstraint("board_id", "name_key", name=op.f("uq_teams_board_id_name_key")),
        sa.UniqueConstraint("code", name=op.f("uq_teams_code")),
    )
    op.create_table(
        "memberships",
        sa.Column("user_id", sa.Integer(), nullable=False),
        sa.Column("board_id", sa.Integer(), nullable=False),
        sa.Column("team_id", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["board_id"], ["boards.id"], name=op.f("fk_memberships_board_id")),
        sa.ForeignKeyConstraint(["team_id"], ["teams.id"], name=op.f("fk_memberships_team_id")),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name=op.f("fk_memberships_user_id")),
        sa.PrimaryKeyConstraint("user_id", "board_id", name=op.f("pk_memberships")),
    )
    with op.batch_alter_table("memberships") as batch_op:
        batch_op.create_index(batch_op.f("ix_memberships_team_id"), ["team_id"], unique=False)

    with op.batch_alter_table("boards") as batch_op:
        batch_op.add_column(sa.Column("opens_at", sa.DateTime(timezone=True), nullable=True))
        batch_op.add_column(sa.Column("closes_at", sa.DateTime(timezone=True), nullable=True))
        batch_op.add_column(sa.Column("scores_per_day", sa.Integer(), nullable=True))
        batch_op.add_column(sa.Column("scores_in_total", sa.Integer(), nullable=True))
        batch_op.add_column(
            sa.Column("verified_only", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(
            sa.Column("final_entries", sa.Integer(), server_default="1", nullable=False)
        )
        batch_op.add_column(
            sa.Column("team_size", sa.Integer(), server_default="10", nullable=False)
        )

    with op.batch_alter_table("evaluations") as batch_op:
        batch_op.add_column(sa.Column("twin_id", sa.Integer(), nullable=True))
        batch_op.create_unique_constraint(batch_op.f("uq_evaluations_twin_id"), ["twin_id"])
        batch_op.create_foreign_key(
            batch_op.f("fk_evaluations_twin_id"), "evaluations", ["twin_id"], ["id"]
        )

    with op.batch_alter_table("jobs") as batch_op:
        batch_op.add_column(
            sa.Column("again", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(sa.Column("worker", sa.String(), nullable=True))
        batch_op.add_column(sa.Column("created_at", sa.DateTime(timezone=True), nullable=True))

    with op.batch_alter_table("submissions") as batch_op:
        batch_op.add_column(sa.Column("team_id", sa.Integer(), nullable=True))
        batch_op.add_column(
            sa.Column("checkpoint", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(
            sa.Column("anonymous", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(sa.Column("hidden_because", sa.String(), nullable=True))
        batch_op.add_column(
            sa.Column("final", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(
            sa.Column("contends", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(
            sa.Column("extra", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(
            sa.Column("server_fault", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(sa.Column("rescoring_error", sa.String(), nullable=True))
        batch_op.add_column(
            sa.Column("mail_owed", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(
            sa.Column("by_admin", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(sa.Column("request_key", sa.String(), nullable=True))
        batch_op.create_index(batch_op.f("ix_submissions_mail_owed"), ["mail_owed"], unique=False)
        batch_op.create_index(batch_op.f("ix_submissions_team_id"), ["team_id"], unique=False)
        batch_op.create_foreign_key(
            batch_op.f("fk_submissions_team_id"), "teams", ["team_id"], ["id"]
        )

    op.execute("UPDATE submissions SET contends = (visibility = 'public')")
    op.execute(
        "UPDATE submissions SET checkpoint = true WHERE folder != '' AND "
        "(verified OR id IN (SELECT submission_id FROM jobs WHERE queue = 'infer'))"
    )
