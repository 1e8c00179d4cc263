"""Run by Alembic, on the connection that `build_alembic_config` passes to it."""

from alembic import context

from motionboard.store.tables import Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    render_as_batch=True,
)
with context.begin_transaction():
    context.run_migrations()
