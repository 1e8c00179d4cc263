"""The handler of training jobs."""

import logging

from sqlalchemy.exc import OperationalError

from motionboard.models.registry import MODELS
from motionboard.store.tables import Run
from motionboard.store.training import service as training_service
from motionboard.worker.handlers.context import JobContext
from motionboard.worker.handlers.reproduction import handle_reproduction
from motionboard.worker.training.messages import SeedProgress
from motionboard.worker.training.process import train_model
from motionboard.worker.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)


def handle_training(context: JobContext[Run]) -> None:
    site, lease, run = context.site, context.lease, context.lease.subject
    if run.is_reproduction:
        handle_reproduction(context)
        return
    latest = run.progress

    def record_progress(progress: list[SeedProgress]) -> None:
        nonlocal latest
        advanced = _count_finished_epochs(progress) > _count_finished_epochs(latest)
        # After a restart, finished seeds report first, so keep the stored progress of the others.
        latest = progress + latest[len(progress) :]
        try:
            training_service.record_progress(site, lease, latest, advanced=advanced)
        except OperationalError as error:
            _log.warning("Progress was not recorded: %s", error.orig)

    benchmark = context.load_benchmark(run.board)
    with RunDirectory(site, run) as directory:
        context.retry_on_storage_outage(lambda: directory.fetch_state(context.report_liveness))
        try:
            with directory.store_state_periodically():
                train_model(
                    run.model,
                    run.settings,
                    benchmark,
                    directory.weights,
                    device=context.device,
                    report=record_progress,
                    stop=context.stop,
                    model_memory_bytes=site.settings.model_memory_mb * 10**6,
                )
        finally:
            context.has_resume_state = directory.has_state()
        context.retry_on_storage_outage(directory.store_weights)
        defaults = MODELS[run.model].get_hyperparameters(benchmark)
        weights_paths = directory.weights.values()
        context.retry_on_storage_outage(
            lambda: training_service.finish_run(site, lease, latest, weights_paths, defaults)
        )


def _count_finished_epochs(progress: list[SeedProgress]) -> int:
    stage_losses = (stage["losses"] for seed in progress for stage in seed.get("preparations", ()))
    return sum(len(seed["history"]) for seed in progress) + sum(map(len, stage_losses))
