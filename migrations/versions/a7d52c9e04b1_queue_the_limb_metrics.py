"""Queue a job that adds the limb metrics to each stochastic result."""

from alembic import op

revision = "a7d52c9e04b1"
down_revision = "a5e07c94d3b8"


def upgrade() -> None:
    # Only each submission's latest public evaluation is ranked. Its job covers the private one.
    op.execute(
        """
        INSERT INTO jobs (evaluation_id, queue, attempts)
        SELECT e.id, CASE WHEN s.checkpoint THEN 'infer' ELSE 'score' END, 0
        FROM evaluations e JOIN submissions s ON s.id = e.submission_id
        WHERE e.id IN (SELECT max(id) FROM evaluations WHERE twin_id IS NULL GROUP BY submission_id)
          AND e.protocol_version = 1
          AND CAST(e.scores AS TEXT) LIKE '%mmade@mean%'
          AND s.status = 'done'
          AND (s.owner_id IS NULL OR CAST(s.files AS TEXT) <> '[]')
          AND CAST(s.files AS TEXT) NOT LIKE '%"deleted_at"%'
          AND NOT EXISTS (SELECT 1 FROM jobs j WHERE j.evaluation_id = e.id)
        ORDER BY e.id DESC
        """
    )
