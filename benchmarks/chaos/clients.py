"""Simulated participants, who submit through the Python client and retry after an error."""

import re
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from benchmarks import reference_metrics
from motionboard import Client
from motionboard.client.upload import ResumableUpload
from motionboard.evaluator.baselines import extrapolate_motion
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.protocol import Floats

Kind = Literal["whole", "resumable", "invalid", "poison"]

_RETRY_TIMEOUT_S = 300


@dataclass
class Attempt:
    """A planned submission. Its predictions are unique, so that misassigned scores are detected."""

    number: int
    account: str
    kind: Kind
    submission_id: int | None = None

    def build_predictions(self, benchmark: Benchmark) -> dict[str, Floats]:
        root_damping, limb_damping = np.random.default_rng(self.number).uniform(0.2, 0.95, 2)
        predictions = {
            name: extrapolate_motion(
                scene.observed, root_damping=root_damping, limb_damping=limb_damping, frames=25
            )
            for name, scene in benchmark.scenes.items()
        }
        if self.kind == "invalid":
            predictions["park"][-1, -1, -1] = np.nan
        return predictions

    def compute_expected_scores(self, benchmark: Benchmark) -> dict[tuple[str, str], float]:
        """Return the reference implementation's pose errors at one second, by scene and metric."""
        return {
            (name, metric): float(errors.mean())
            for name, prediction in self.build_predictions(benchmark).items()
            for metric, errors in reference_metrics.compute_pose_errors(
                prediction[:, :, [24]], benchmark.scenes[name].future[:, :, [24]]
            ).items()
        }


@dataclass
class Participants:
    benchmark: Benchmark
    tokens: dict[str, str]
    urls: list[str]
    directory: Path
    error_counts: Counter[str] = field(default_factory=Counter)
    """The number of errors of each kind that the client raised."""

    def create_client(self, account: str, url_index: int = 0) -> Client:
        return Client(self.urls[url_index % len(self.urls)], self.tokens[account], progress=False)

    def submit_attempt(self, attempt: Attempt) -> None:
        file = self.directory / f"{attempt.number}.npz"
        np.savez(file, allow_pickle=False, **attempt.build_predictions(self.benchmark))
        deadline = time.monotonic() + _RETRY_TIMEOUT_S
        with self.create_client(attempt.account, attempt.number) as client:
            while attempt.submission_id is None:
                try:
                    attempt.submission_id = self._send_file(client, attempt, file)
                except MotionboardError as error:
                    if time.monotonic() > deadline or "quota" in str(error):
                        raise
                    self.error_counts[re.split(r" http| for \d|\.", str(error))[0]] += 1
                    time.sleep(1)
        file.unlink()

    def _send_file(self, client: Client, attempt: Attempt, file: Path) -> int:
        name, method = self.benchmark.name, f"Method {attempt.number}"
        if attempt.kind != "resumable":
            return int(client.submit(name, file, method=method, wait=False)["id"])
        # This is how the client sends a large file.
        files = [NamedFile(file.name, file)]
        upload = ResumableUpload(files, client.call, lambda *_: None, lambda _: None)
        return int(upload.submit(f"/benchmarks/{name}/uploads", {"method": method})["id"])
