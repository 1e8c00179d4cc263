"""The Celery application. Its messages only wake workers, which read jobs from the database."""

import ssl

from celery import Celery

from motionboard.store.settings import Settings

_CONNECT_TIMEOUT_S = 2


def create_celery(settings: Settings) -> Celery:
    celery = Celery("motionboard", set_as_current=False)
    celery.conf.update(
        task_ignore_result=True,
        # No limit. Kombu counts a message whose acknowledgement failed against it for ever, and at
        # the limit it stops reading from Redis, so that it never notices the lost connection.
        worker_prefetch_multiplier=0,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        # A late notification is useless, since workers also poll the job table.
        task_publish_retry=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
    )
    if settings.broker_url:
        celery.conf.update(
            broker_url=settings.broker_url,
            broker_transport_options={
                "global_keyprefix": "motionboard:",
                "max_retries": 0,
                "socket_connect_timeout": _CONNECT_TIMEOUT_S,
                "socket_timeout": 5 * _CONNECT_TIMEOUT_S,
            },
        )
        if settings.broker_url.startswith("rediss://"):
            # With no TLS options, Kombu verifies nothing. The URL's ssl_* parameters replace these,
            # and redis-py then verifies by default.
            celery.conf.update(
                broker_use_ssl={"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
            )
    else:
        celery.conf.update(
            broker_transport="motionboard.store.broker.sqlite_transport:Transport",
            broker_host="embedded",
            broker_transport_options={"path": str(settings.home / "broker.db")},
        )
    return celery
