"""Sends notifications from a background thread, so that a broker outage blocks no request."""

import logging
import threading
from contextlib import suppress
from functools import cache
from queue import Full, Queue
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from celery import Celery

TASK_NAME = "motionboard.drain"

_MAX_UNSENT = 100

_log = logging.getLogger(__name__)
_Outbox = Queue[tuple["Celery", str, str]]


def send_notification(celery: Celery, queue: str, consumer_name: str) -> None:
    with suppress(Full):
        _get_outbox().put_nowait((celery, queue, consumer_name))


@cache
def _get_outbox() -> _Outbox:
    outbox = _Outbox(_MAX_UNSENT)
    threading.Thread(target=_deliver_notifications, args=(outbox,), daemon=True).start()
    return outbox


def _deliver_notifications(outbox: _Outbox) -> None:
    is_failing = False
    while True:
        celery, queue, consumer_name = outbox.get()
        try:
            celery.send_task(TASK_NAME, args=(consumer_name,), queue=queue)
            is_failing = False
        except Exception as error:
            if not is_failing:
                _log.warning("The broker is unreachable, so workers must poll for jobs: %s", error)
            is_failing = True
