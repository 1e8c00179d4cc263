"""Logging for the long-running commands, as text or as one JSON object per line."""

import logging
import sys
import threading

from pythonjsonlogger.json import JsonFormatter

from motionboard.store.settings import Settings

_log = logging.getLogger("motionboard")


def configure_logging(settings: Settings) -> None:
    """Log warnings and errors. The JSON format also logs job events and modifying requests."""
    if settings.log_format == "text":
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        return
    handler = logging.StreamHandler()
    handler.formatter = JsonFormatter(
        ["levelname", "name", "process", "message"],
        rename_fields={"levelname": "level", "name": "logger"},
        timestamp="time",
    )
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    _log.setLevel(logging.INFO)
    sys.excepthook = lambda _kind, error, _trace: _log_uncaught_exception(error)
    threading.excepthook = lambda arguments: _log_uncaught_exception(arguments.exc_value)


def log_startup_message(settings: Settings, text: str) -> None:
    if settings.log_format == "text":
        print(text, flush=True)
    else:
        _log.info(text)


def _log_uncaught_exception(error: BaseException | None) -> None:
    _log.critical("An exception was not caught", exc_info=error)
