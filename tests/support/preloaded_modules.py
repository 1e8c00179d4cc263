"""The imports that the fork server of `forked_commands` does once for all commands."""

# ruff: noqa: F401
import gc

import anyio._backends._asyncio
import celery.app.amqp
import celery.app.control
import celery.backends.base
import celery.concurrency.solo
import celery.worker.components
import celery.worker.consumer
import celery.worker.strategy
import kombu.transport.redis
import numpy.ma
import numpy.random
import psycopg
import sqlalchemy.dialects.postgresql
import sqlalchemy.dialects.sqlite
import sqlalchemy.orm
from fastapi.routing import iter_route_contexts

import motionboard.app.application
import motionboard.app.server
import motionboard.cli.servers
import motionboard.client.api
import motionboard.evaluator.multi_person.scoring
import motionboard.evaluator.stochastic.scoring
import motionboard.store.broker.celery_app
import motionboard.store.logging_config
import motionboard.worker.service
import tests.support.forked_commands
from motionboard.app import api, long_polling, pages
from motionboard.app.templating import templates
from motionboard.store.broker import sqlite_transport

# Polling every few milliseconds takes CPU time from the tests that run at the same time.
long_polling._MIN_INTERVAL_S = sqlite_transport.Transport.polling_interval = 0.03
sqlalchemy.orm.configure_mappers()
for name in templates.list_templates():
    templates.get_template(name)
# FastAPI builds the validators of nested routers on first use, and keeps them.
list(iter_route_contexts([*api.router.routes, *pages.router.routes]))
gc.freeze()
