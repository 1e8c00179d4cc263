"""A GPU that is missing, broken or full is the server's fault. These tests need no GPU."""

import logging
import subprocess
import sys
import threading
from datetime import timedelta
from functools import partial
from select import POLLERR, poll

import pytest
import torch
from sqlalchemy import select, update

from motionboard import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.inference_cost import Limits
from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.models import devices
from motionboard.models.device_faults import DeviceFault, exceeds_memory_limit, to_device_fault
from motionboard.models.inference import onnx_sessions
from motionboard.models.inference.torch_predictor import run_network
from motionboard.models.registry import MODELS
from motionboard.store.accounts import users
from motionboard.store.challenges.quota import get_quota
from motionboard.store.files import submission_files
from motionboard.store.jobs import leases
from motionboard.store.jobs.health import get_queue_health, is_delayed
from motionboard.store.jobs.queue import MAX_ATTEMPTS
from motionboard.store.settings import Settings
from motionboard.store.submissions import service as submission_service
from motionboard.store.tables import INFER_QUEUE, Job, Run, Submission
from motionboard.store.training import service as training_service
from motionboard.store.validation import Details
from motionboard.worker import device_selection, executor
from motionboard.worker.device_selection import DeviceSelector
from motionboard.worker.handlers import training as training_handler
from motionboard.worker.sandbox import child, launcher, probe
from motionboard.worker.sandbox.process import Sandbox
from motionboard.worker.service import Worker
from motionboard.worker.training import process as training_process
from motionboard.worker.training.child import describe_error
from tests.support import checkpoints

embedded = pytest.mark.parametrize("stopped_site", ["embedded"], indirect=True)

OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
IDLE_GPU, BUSY_GPU = probe.GpuStatus("Test GPU", 600), probe.GpuStatus("Test GPU", 70_000)
BROKEN_GPU = DeviceFault("The GPU failed: CUDA error: unknown error")


@pytest.fixture(autouse=True)
def hidden_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(device_selection, "_failed_probes", device_selection.queue.SimpleQueue())


@pytest.fixture
def set_probe_outcome(monkeypatch):
    def run_probe(outcome, _device):
        if isinstance(outcome, DeviceFault):
            raise outcome
        return outcome

    def set_outcome(outcome, onnx_outcome=None):
        monkeypatch.setattr(device_selection, "probe_gpu", partial(run_probe, outcome))
        monkeypatch.setattr(
            device_selection, "probe_onnx_runtime", partial(run_probe, onnx_outcome)
        )

    monkeypatch.setattr(device_selection, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(device_selection, "_FIRST_RETRY_DELAY_S", 0)
    return set_outcome


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "weights.safetensors"
    path.write_bytes(checkpoints.encode_seeded_weights("mrt"))
    return NamedFile(path.name, path)


@pytest.fixture
def submission(stopped_site, tiny_benchmark, weights):
    owner = users.add_user(stopped_site.site, "participant", "long enough")
    details = Details(method="Method")
    return submission_service.submit_files(
        stopped_site.site, owner, stopped_site.add_benchmark(tiny_benchmark), details, [weights]
    )


@pytest.fixture
def stub_child(monkeypatch):
    """Replace the model and the GPU in the sandbox's child, which then imports no torch."""

    def stub(load_expression, *, uses_gpu=True):
        program = f"""
import os
from motionboard.worker.sandbox import child
def fail(message):
    raise RuntimeError(message)
child._import_runtime = lambda *_: (lambda files, device: {load_expression}, False)
child._start_torch_device = lambda _: ("Test GPU", 0) if {uses_gpu} else None
child.exit_with_parent = lambda: None
child.confine_process = lambda *_, **__: None
child.main()
"""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-c", program]
        monkeypatch.setattr(launcher, "start_child", lambda *_: subprocess.Popen(command, **pipes))

    return stub


def run_attempt(site, submission):
    with site.begin_transaction() as session:
        session.execute(update(Job).values(heartbeat_at=None))
    return executor.run_attempt(site, leases.acquire_lease(site, submission), device="cuda")


def assert_status_and_file_preserved(site, submission, expected_status):
    with site.open_read_session() as session:
        stored = session.get_one(Submission, submission.id)
        assert stored.status == expected_status
        assert stored.server_fault == (expected_status == "failed")
        [file] = submission_files.list_stored_files(site, stored)
        assert file.path.exists()


@pytest.mark.parametrize(
    ("error", "is_out_of_memory"),
    [
        (OUT_OF_MEMORY, True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), False),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), False),
    ],
)
def test_cuda_errors_are_device_faults(error, is_out_of_memory):
    assert to_device_fault(error).is_out_of_memory == is_out_of_memory
    assert describe_error(error).status == "device_fault"
    assert describe_error(error).is_out_of_memory == is_out_of_memory


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [
        (RuntimeError("size mismatch"), "permanent_error"),
        (Refusal("cuda.pt is truncated"), "permanent_error"),
        (OSError(28, "No space left on device", "/data/cuda/run"), "transient_error"),
        (MemoryError(), "transient_error"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "transient_error"),
    ],
)
def test_other_errors_are_not_device_faults(error, expected_status):
    assert to_device_fault(error) is None
    assert describe_error(error).status == expected_status


@pytest.mark.usefixtures("forked_children")
def test_training_keeps_resume_state_after_device_fault(tiny_benchmark, tmp_path):
    (state_path := training_process.get_state_path(tmp_path / "weights")).write_bytes(b"state")
    hyperparameters, paths = MODELS["mrt"].default_hyperparameters, {10: tmp_path / "weights"}
    with pytest.raises(DeviceFault, match="finds no CUDA device"):
        training_process.train_model(
            "mrt", hyperparameters, tiny_benchmark, paths, device="cuda", report=print
        )
    assert state_path.read_bytes() == b"state"


def test_training_stopped_before_its_request_is_interrupted(tiny_benchmark, tmp_path, monkeypatch):
    stop, send_message = threading.Event(), training_process.send_message

    def send_after_stop(pipe, request):
        stop.set()
        poller = poll()
        poller.register(pipe, POLLERR)
        assert poller.poll(30_000)
        send_message(pipe, request)

    monkeypatch.setattr(training_process, "send_message", send_after_stop)
    hyperparameters, paths = MODELS["mrt"].default_hyperparameters, {10: tmp_path / "weights"}
    with pytest.raises(training_process.Interrupted):
        training_process.train_model(
            "mrt", hyperparameters, tiny_benchmark, paths, device="cpu", report=print, stop=stop
        )


def test_inference_halves_batch_when_out_of_memory(monkeypatch):
    network = checkpoints.build_seeded_network("mrt")
    observed = torch.from_numpy(checkpoints.build_seeded_windows(3)).repeat(3, 1, 1, 1, 1)[:5]
    observed += torch.arange(5).view(5, 1, 1, 1, 1)
    monkeypatch.setattr(network, "cpu_batch_bodies", 100)
    expected, forward, max_window_count = run_network(network, observed), network.forward, 2

    def forward_with_limit(batch):
        if len(batch) > max_window_count:
            raise OUT_OF_MEMORY
        return forward(batch)

    monkeypatch.setattr(network, "forward", forward_with_limit)
    torch.testing.assert_close(run_network(network, observed), expected)
    max_window_count = 0
    with pytest.raises(torch.OutOfMemoryError):
        run_network(network, observed)


@pytest.mark.parametrize(
    ("load_expression", "uses_gpu", "expected_error"),
    [
        ("fail('CUDA out of memory')", True, DeviceFault),
        ("os._exit(1)", True, DeviceFault),
        ("fail('size mismatch')", True, Refusal),
        ("fail('CUDA out of memory')", False, Refusal),
    ],
)
def test_sandbox_reports_only_gpu_failures_as_device_faults(
    stub_child, weights, load_expression, uses_gpu, expected_error
):
    stub_child(load_expression, uses_gpu=uses_gpu)
    sandbox = Sandbox("cuda", Limits(), trusted=False)
    with pytest.raises(expected_error), sandbox.load([weights], MULTI_PERSON, [3]):
        pass


def test_sandbox_reports_gpu_timeout_of_weights_as_device_fault(stub_child, weights):
    stub_child("sum(range(10**12))")
    sandbox = Sandbox("cuda", Limits(seconds_per_window=0.01), trusted=False)
    with pytest.raises(DeviceFault, match="time limit"), sandbox.load([weights], MULTI_PERSON, [3]):
        pass


@embedded
@pytest.mark.usefixtures("forked_children")
def test_submission_is_postponed_while_gpu_is_unusable(stopped_site, submission, set_probe_outcome):
    set_probe_outcome(BROKEN_GPU)
    assert run_attempt(stopped_site.site, submission) == "postponed"
    assert_status_and_file_preserved(stopped_site.site, submission, "queued")


@embedded
def test_full_gpu_preserves_files_and_quota(
    stopped_site, submission, stub_child, set_probe_outcome
):
    site = stopped_site.site
    stub_child("fail('CUDA out of memory')")
    set_probe_outcome(BUSY_GPU)
    assert run_attempt(site, submission) == "postponed"
    # An idle GPU that is too small must not retry the job forever.
    set_probe_outcome(IDLE_GPU)
    events = [run_attempt(site, submission) for _ in range(MAX_ATTEMPTS)]
    assert events == ["crashed"] * (MAX_ATTEMPTS - 1) + ["failed"]
    assert_status_and_file_preserved(site, submission, "failed")
    with site.open_read_session() as session:
        stored = session.get_one(Submission, submission.id)
        quota = get_quota(site, stored.owner, stored.board)
    assert (quota.scores.used, quota.refusals.used) == (0, 0)


@pytest.mark.usefixtures("forked_children")
def test_probe_fails_when_cuda_does_not_start(monkeypatch):
    monkeypatch.setattr(probe, "check_driver", lambda: None)
    with pytest.raises(DeviceFault, match="finds no CUDA device"):
        probe.probe_gpu()


@embedded
def test_cuda_worker_is_unhealthy_until_probe_passes(
    stopped_site, submission, set_probe_outcome, tmp_path
):
    worker = Worker(stopped_site.site, [INFER_QUEUE], "cuda", alive_file := tmp_path / "alive")

    def get_health():
        worker._device_selector.update_device()
        worker._poll_jobs()
        worker._report_status()
        [state] = get_queue_health(stopped_site.site).workers
        return alive_file.exists(), state.serves_queue(INFER_QUEUE), state.device_error

    set_probe_outcome(BROKEN_GPU)
    assert get_health() == (False, False, str(BROKEN_GPU))
    worker._serve_queue(INFER_QUEUE)
    [warning] = (w for w in get_queue_health(stopped_site.site).warnings if INFER_QUEUE in w)
    assert warning.endswith(str(BROKEN_GPU))
    submission.created_at -= timedelta(minutes=1)
    with stopped_site.site.open_read_session() as session:
        assert is_delayed(session, submission)
        job = session.scalar(select(Job).where(Job.submission_id == submission.id))
        assert (job.attempts, job.heartbeat_at) == (0, None)
    set_probe_outcome(IDLE_GPU)
    assert get_health() == (True, True, None)
    with stopped_site.site.open_read_session() as session:
        assert not is_delayed(session, submission)


def test_auto_device_falls_back_to_cpu_and_logs_cause(set_probe_outcome, caplog, tmp_path):
    selector = DeviceSelector("auto", Settings(home=tmp_path), needs_onnx=True)
    set_probe_outcome(IDLE_GPU)
    selector.update_device()
    assert selector.device == "cuda"
    set_probe_outcome(BROKEN_GPU)
    assert device_selection.is_gpu_outage(BROKEN_GPU, "cuda", needs_onnx=True)
    with caplog.at_level(logging.WARNING):
        selector.update_device()
    assert selector.device == "cpu"
    assert f"Models run on the CPU. {BROKEN_GPU}" in caplog.messages
    assert selector.get_status().cpu_fallback_reason in caplog.messages
    set_probe_outcome(IDLE_GPU)
    selector.update_device()
    assert selector.device == "cuda"
    assert selector.get_status().cpu_fallback_reason is None


@pytest.mark.parametrize(
    ("requested_device", "needs_onnx", "expected_device"),
    [("cuda:1", True, None), ("cuda:1", False, "cuda:1"), ("auto", True, "auto")],
)
def test_onnx_runtime_without_cuda_is_reported(
    set_probe_outcome, caplog, tmp_path, requested_device, needs_onnx, expected_device
):
    selector = DeviceSelector(requested_device, Settings(home=tmp_path), needs_onnx=needs_onnx)
    set_probe_outcome(IDLE_GPU, DeviceFault("No provider."))
    selector.update_device()
    assert selector.device == expected_device
    assert ("No provider." in caplog.text) == needs_onnx
    if requested_device == "auto":
        status = selector.get_status()
        assert status.device == "cuda"
        assert status.cpu_fallback_reason == "ONNX graphs run on the CPU. No provider."


def test_onnx_probe_fails_when_cuda_does_not_start(monkeypatch):
    monkeypatch.setattr(probe, "check_driver", lambda: None)
    with pytest.raises(DeviceFault, match="CUDA"):
        probe.probe_onnx_runtime("cuda")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_session_on_cuda_never_falls_back_silently(monkeypatch):
    onnx_sessions.run_self_test("cpu")
    monkeypatch.setattr(onnx_sessions, "has_cuda", lambda: True)
    with pytest.raises(DeviceFault, match="CUDA"):
        child._start_onnx_device("cuda", has_gpu=True)
    assert not child._start_onnx_device("auto", has_gpu=True)


def format_torch_memory_error(requested_size, allocated_size):
    return (
        f"CUDA out of memory. Tried to allocate {requested_size}. GPU 0 has a total capacity of "
        "79.19 GiB of which 12.00 MiB is free. 3.73 GiB allowed; Of the allocated memory "
        f"{allocated_size} is allocated by PyTorch, with 2.00 MiB allocated in private pools "
        "(e.g., CUDA Graphs), and 100.00 MiB is reserved by PyTorch but unallocated."
    )


@pytest.mark.parametrize(
    ("requested_size", "allocated_size", "expected_error", "expected_message"),
    [
        ("700.00 MiB", "3.00 GiB", Refusal, "limit on GPU memory.*4,000 MB"),
        ("600.00 MiB", "3.00 GiB", DeviceFault, "out of memory"),
    ],
)
def test_only_a_model_above_its_gpu_memory_limit_is_refused(
    stub_child, weights, requested_size, allocated_size, expected_error, expected_message
):
    stub_child(f"fail({format_torch_memory_error(requested_size, allocated_size)!r})")
    loading = Sandbox("cuda", Limits(), trusted=False).load([weights], MULTI_PERSON, [3])
    with pytest.raises(expected_error, match=expected_message), loading:
        pass


def test_onnx_runtime_error_is_reduced_to_its_cause():
    error = RuntimeError("cuda_call.cc:154 [with THRW = true; ] CUDA failure 35: too old ; GPU=-1")
    assert str(to_device_fault(error)) == "The GPU failed: CUDA failure 35: too old"


def test_onnx_arena_limit_is_distinguished_from_a_full_gpu():
    at_limit = RuntimeError("BFCArena Available memory of 0 is smaller than requested bytes of 256")
    full_gpu = RuntimeError("BFCArena Failed to allocate memory for requested buffer of size 256")
    assert exceeds_memory_limit(at_limit, 10**9)
    assert not exceeds_memory_limit(full_gpu, 10**9)
    assert to_device_fault(full_gpu).is_out_of_memory


@pytest.mark.parametrize(("total_gb", "expected_gb"), [(80, 69.9), (8, 4)])
def test_training_leaves_gpu_memory_for_inference_and_steering(monkeypatch, total_gb, expected_gb):
    fractions = []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, total_gb * 10**9))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fractions.append)
    limit_bytes = devices.compute_training_memory_limit(4 * 10**9)
    devices.limit_gpu_memory(limit_bytes)
    assert fractions == [pytest.approx(expected_gb / total_gb)]
    error = torch.OutOfMemoryError(format_torch_memory_error("70.00 GiB", "0 bytes"))
    outcome = describe_error(error, limit_bytes)
    assert (outcome.status, outcome.is_out_of_memory) == ("device_fault", False)
    assert f"limit of {expected_gb * 1000:,.0f} MB" in outcome.message


@embedded
@pytest.mark.parametrize("has_state", [True, False])
def test_device_faults_never_fail_a_run_that_has_resume_state(
    stopped_site, tiny_benchmark, set_probe_outcome, monkeypatch, has_state
):
    site, state_paths = stopped_site.site, []

    def train_model(_model, _settings, _benchmark, weights, **_):
        state_paths.append(training_process.get_state_path(weights[10]))
        if has_state and len(state_paths) == 1:
            state_paths[0].write_bytes(b"state")
        raise BROKEN_GPU

    monkeypatch.setattr(training_handler, "train_model", train_model)
    set_probe_outcome(IDLE_GPU)
    admin = users.add_user(site, "host", "long enough", admin=True)
    benchmark = stopped_site.add_benchmark(tiny_benchmark)
    run = training_service.start_run(site, admin, benchmark, "mrt", {"epochs": 1}, [10])
    expected_events = ["crashed"] * (MAX_ATTEMPTS - 1)
    expected_events += ["postponed"] * 2 if has_state else ["failed"]
    assert [run_attempt(site, run) for _ in expected_events] == expected_events
    with site.open_read_session() as session:
        assert session.get_one(Run, run.id).status == ("queued" if has_state else "failed")
    assert state_paths[0].exists() == has_state
