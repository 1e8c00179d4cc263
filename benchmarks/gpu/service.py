"""Trains and scores over REST, with a worker on the device under test and then one on the CPU."""

import re
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.gpu.checklist import Checklist
from benchmarks.stack import Installation, kill_process_group
from motionboard import Client, export_onnx
from motionboard.client.api import Json
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.models.checkpoints.architecture_detection import load_network
from motionboard.models.settings import Hyperparameters

SCORE_TOLERANCE = 1e-4
_H100_TARGETS_S = {"socialtgcn": 45, "tandem": 30}
_RUN_TIMEOUT_S = 90
_POLL_INTERVAL_S = 0.1


def compute_score_difference(scores: Sequence[Json], expected_scores: Sequence[Json]) -> float:
    """Return the largest difference, relative to the expected value where that exceeds 1."""
    values, expected = (
        {(score["scene"], score["metric"], score["horizon_ms"]): score["value"] for score in side}
        for side in (scores, expected_scores)
    )
    if not expected or values.keys() != expected.keys():
        raise ValueError(f"Expected the scores {list(expected)}, got {list(values)}.")
    differences = [abs(values[key] - value) / max(abs(value), 1) for key, value in expected.items()]
    return float(np.max(differences))


class ServiceChecks:
    def __init__(self, site: Installation, device: str, checklist: Checklist) -> None:
        self._site, self._device, self._checklist = site, device, checklist
        # Only a user who is no admin is refused if the sandbox does not work.
        self._admin, self._user = self._add_user("host", "--admin"), self._add_user("entrant")
        site.start_server("--no-worker")
        # With `cuda` the worker accepts no job after a failed probe. `auto` shows what still works.
        self._worker_device = device if device == "cpu" or self._check_probe() else "auto"
        self._worker = self._start_worker(self._worker_device)

    def measure_run(self, benchmark: Benchmark, model: str, settings: Hyperparameters) -> None:
        """Time all epochs with their validation. The target is a check only on an H100."""
        run_id = self._admin.start_run(benchmark.name, model, settings=settings)["id"]
        try:
            run = self._wait_for_run(run_id, lambda run: run["submission_id"] is not None)
        except TimeoutError:
            self._admin.call("POST", f"/runs/{run_id}/cancel")
            raise
        [progress], target_s = run["progress"], _H100_TARGETS_S[model]
        label = f"{model}, {progress['epochs']} epochs of {progress['steps_per_epoch']} steps"
        summary = (
            f"{progress['seconds']:.1f} s on {progress['device']}, to {run['validation_mm']:.1f} mm"
            f"; the target on an H100 is {target_s} s"
        )
        is_on_time = "H100" not in progress["device"] or progress["seconds"] <= target_s
        is_on_device = progress["device"].startswith(self._device)
        self._checklist.record_check(label, summary, passed=is_on_device and is_on_time)

    def check_resume(self, benchmark: Benchmark, model: str, settings: Hyperparameters) -> Path:
        """Kill the worker after a run's first epoch, finish the run, and return its weights."""
        run_id = self._admin.start_run(benchmark.name, model, settings=settings)["id"]
        run = self._wait_for_run(run_id, lambda run: any(s["history"] for s in run["progress"]))
        kill_process_group(self._worker)
        self._worker = self._start_worker(self._worker_device)
        [before] = run["progress"]
        [after] = self._wait_for_run(run_id, lambda run: run["status"] == "done")["progress"]
        log_entry = re.search(r"Resuming seed \d+ from step (\d+)", self._site.log_path.read_text())
        resumed_step = int(log_entry[1]) if log_entry else 0
        step_count = after["epochs"] * after["steps_per_epoch"]
        self._checklist.record_check(
            f"{model}, killed and resumed",
            f"from step {resumed_step} to {after['step']} of {step_count}, on {after['device']}",
            passed=0 < resumed_step < after["step"] == step_count
            and after["history"][: len(before["history"])] == before["history"]
            and after["device"].startswith(self._device),
        )
        return self._admin.weights(run_id, self._site.home.with_name(f"{model}.safetensors"))

    def check_parity(self, checkpoints: Sequence[tuple[Benchmark, Path]]) -> None:
        """Submit each checkpoint to the worker under test, and again to a worker on the CPU."""
        submissions = self._score_checkpoints(checkpoints)
        kill_process_group(self._worker)
        self._worker = self._start_worker("cpu")
        cpu_submissions = self._score_checkpoints(checkpoints)
        for (_, path), actual, expected in zip(
            checkpoints, submissions, cpu_submissions, strict=True
        ):
            difference = compute_score_difference(actual["scores"], expected["scores"])
            cost, cpu_cost = actual["cost"], expected["cost"]
            self._checklist.record_check(
                f"{path.name}, against the CPU",
                f"{len(actual['scores'])} scores differ by at most {difference:.1e}; "
                f"{cost['ms_per_window']:.2f} ms a window on {cost['device']}, "
                f"{cpu_cost['ms_per_window']:.2f} on {cpu_cost['device']}",
                passed=difference <= SCORE_TOLERANCE
                and cost["device"].startswith(self._device)
                and cpu_cost["device"] == "cpu",
            )

    def _check_probe(self) -> bool:
        doctor = self._site.run_command("doctor", "--gpu")
        passed, lines = doctor.returncode == 0, doctor.stdout.splitlines()
        findings = [" ".join(line.split()) for line in lines if re.match(r"FAIL|\w+ +gpu", line)]
        summary = "; ".join(findings) or doctor.stderr
        self._checklist.record_check("doctor --gpu", summary, passed=passed)
        return passed

    def _score_checkpoints(self, checkpoints: Sequence[tuple[Benchmark, Path]]) -> list[Json]:
        submission_ids = [
            self._user.submit(benchmark.name, path, method="Parity", wait=False)["id"]
            for benchmark, path in checkpoints
        ]
        return [
            self._user.wait(submission_id, timeout=self._checklist.get_remaining_s())
            for submission_id in submission_ids
        ]

    def _wait_for_run(self, run_id: int, condition: Callable[[Json], bool]) -> Json:
        timeout_s = min(_RUN_TIMEOUT_S, self._checklist.get_remaining_s())
        deadline = time.monotonic() + timeout_s
        while not condition(run := self._admin.run(run_id)):
            if run["status"] == "failed":
                raise RuntimeError(run["error"])
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"After {timeout_s:.0f} s the run is {run['status']}, "
                    f"with {run['fraction_done']:.0%} of its steps done."
                )
            time.sleep(_POLL_INTERVAL_S)
        return run

    def _add_user(self, *arguments: str) -> Client:
        command = self._site.run_command("user", "add", *arguments)
        command.check_returncode()
        return Client(self._site.url, command.stdout.split()[-1], progress=False)

    def _start_worker(self, device: str) -> subprocess.Popen[bytes]:
        return self._site.start_worker("--device", device)


def export_graph(benchmark: Benchmark, weights_path: Path) -> Path:
    """Export the network in `weights_path` as one ONNX graph beside it, and return its path."""
    _, network = load_network(NamedFile(weights_path.name, weights_path), benchmark.protocol)
    [graph_path] = export_onnx(network, weights_path.with_suffix(".onnx"))
    return graph_path
