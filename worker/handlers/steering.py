"""Handles steering requests, and keeps the most recently used model loaded in its sandbox."""

import threading
import time
from contextlib import ExitStack

from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.protocol import Floats
from motionboard.store.boards.service import load_board_benchmark
from motionboard.store.files import submission_files
from motionboard.store.site import Site
from motionboard.store.submissions import steering
from motionboard.store.tables import Steering
from motionboard.worker.handlers.checkpoint_scoring import create_sandbox, group_model_files
from motionboard.worker.sandbox.process import SandboxedModel

_IDLE_TIMEOUT_S = 300


class SteeringHandler:
    def __init__(self, site: Site, stopping: threading.Event) -> None:
        self._site, self._stopping = site, stopping
        self._loaded: dict[int, SandboxedModel] = {}
        self._sandboxes = ExitStack()
        self._used_at = time.monotonic()

    def drain_requests(self, device: str) -> None:
        while not self._stopping.is_set() and (record := steering.acquire_next_request(self._site)):
            outcome: Floats | str = "The worker failed. Its log has the cause."
            try:
                outcome = self._handle_request(record, device)
            except MotionboardError as error:
                outcome = str(error)
            finally:
                steering.record_result(self._site, record, outcome)
                if isinstance(outcome, str):
                    self.unload_model()
                self._used_at = time.monotonic()
        if time.monotonic() - self._used_at > _IDLE_TIMEOUT_S:
            self.unload_model()

    def unload_model(self) -> None:
        self._loaded.clear()
        self._sandboxes.close()

    def _handle_request(self, record: Steering, device: str) -> Floats:
        site, submission, request = self._site, record.submission, record.request
        benchmark = load_board_benchmark(site, submission.board)
        scene = benchmark.scenes[request["scene"]]
        if submission.id not in self._loaded:
            self.unload_model()
            sandbox = create_sandbox(site, benchmark, submission, device, self._stopping)
            # The viewer shows the first seed's model.
            files = self._sandboxes.enter_context(
                submission_files.fetch_files(site, submission, lambda: None)
            )
            loading = sandbox.load(
                group_model_files(submission, files)[0], benchmark.protocol, [scene.persons]
            )
            self._loaded[submission.id] = self._sandboxes.enter_context(loading)
        observed = scene.observed[request["index"]]
        return self._loaded[submission.id].steer(observed, request["sample"], request["offsets"])
