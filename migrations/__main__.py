"""Drafts a migration from the change to the tables: python -m motionboard.migrations "Message"."""

import sys

from alembic import command
from sqlalchemy import create_engine

from motionboard.migrations.steps import build_alembic_config

if __name__ == "__main__":
    with create_engine("sqlite://").begin() as connection:
        config = build_alembic_config(connection)
        command.upgrade(config, "head")
        command.revision(config, sys.argv[1], autogenerate=True)
    print("Set LATEST_REVISION in migrations/__init__.py to its revision.")
