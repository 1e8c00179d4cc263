"""GPU selection and reporting on a machine with several GPUs, through a stub `nvidia-smi`."""

import os
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import typer
from fastapi.testclient import TestClient

from motionboard.app.application import create_app
from motionboard.cli import doctor, servers
from motionboard.cli.common import parse_device
from motionboard.models.device_faults import DeviceFault
from motionboard.store.accounts import tokens, users
from motionboard.store.tables import INFER_QUEUE
from motionboard.worker import device_selection
from motionboard.worker.processes import gpus, spawn, supervisor
from motionboard.worker.sandbox.probe import GpuStatus, probe_gpu
from motionboard.worker.service import Worker

NVIDIA_SMI = """#!/bin/sh
echo '0, GPU-aaaa, NVIDIA H100 80GB HBM3, 1024, 81559'
echo '1, GPU-bbbb, NVIDIA L4, 2048, 23034'
echo '2, GPU-cccc, NVIDIA GB10, [N/A], [N/A]'
"""


@pytest.fixture(autouse=True)
def device_directory(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (directory := tmp_path / "dev").mkdir()
    for name in "null", "nvidia0", "nvidia1", "nvidia10", "nvidiactl", "nvidia-uvm":
        (directory / name).touch()
    monkeypatch.setattr(gpus, "_DEVICE_DIRECTORY", directory)
    monkeypatch.setattr(gpus, "_DRIVER_DIRECTORY", tmp_path / "driver")
    return directory


@pytest.mark.parametrize(
    ("visible_ids", "device", "expected_id"),
    [
        (None, "auto", "GPU-aaaa"),
        (None, "cuda:1", "GPU-bbbb"),
        (None, "cpu", None),
        ("2, 0", "cuda", "GPU-cccc"),
        ("2,0", "cuda:1", "GPU-aaaa"),
        ("GPU-bb", "cuda:0", "GPU-bbbb"),
        ("MIG-dddd,MIG-eeee", "cuda:1", "MIG-eeee"),
        ("", "cuda", ""),
        ("-1,0", "auto", "-1,0"),
    ],
)
def test_child_sees_only_the_selected_gpu(monkeypatch, visible_ids, device, expected_id):
    if visible_ids is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_ids)
    program = "import os, sys; sys.stdout.write(repr(os.environ.get('CUDA_VISIBLE_DEVICES')))"
    (gpus._DEVICE_DIRECTORY / "print_gpu.py").write_text(program)
    monkeypatch.setenv("PYTHONPATH", str(gpus._DEVICE_DIRECTORY))
    with spawn.start_child("print_gpu", device=device) as child:
        assert child.stdout.read().decode() == repr(expected_id)


def test_invalid_devices_are_rejected(monkeypatch):
    for text in "gpu", "cuda:", "cuda:-1", "cuda:01", "cpu:0":
        with pytest.raises(typer.BadParameter):
            parse_device(text)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    with pytest.raises(DeviceFault, match=r"no GPU cuda:2\. .* is 2,"):
        gpus.prepare_child_gpu(parse_device("cuda:2"))


def test_worker_exits_if_its_gpu_index_is_not_listed():
    with pytest.raises(DeviceFault, match="no GPU cuda:5"):
        servers.run_worker(device="cuda:5")


def test_probe_reports_the_error_of_nvidia_smi(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Driver/library version mismatch; exit 18")
    assert gpus.list_gpus() == []
    with pytest.raises(DeviceFault, match="nvidia-smi failed: Driver/library version mismatch"):
        probe_gpu()


def test_sandbox_opens_only_the_selected_gpus_node(device_directory, monkeypatch):
    def list_node_names():
        return {node.name for node in gpus.list_device_nodes()}

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-bbbb")
    assert list_node_names() == {"nvidia0", "nvidia1", "nvidia10", "nvidiactl", "nvidia-uvm"}
    for bus_id, uuid, minor in ("0000:01:00.0", "GPU-aaaa", 1), ("0000:02:00.0", "GPU-bbbb", 0):
        (directory := gpus._DRIVER_DIRECTORY / bus_id).mkdir(parents=True)
        text = f"GPU UUID: \t {uuid}\nBus Location: \t {bus_id}\nDevice Minor: \t {minor}\n"
        (directory / "information").write_text(text)
    assert list_node_names() == {"nvidia0", "nvidiactl", "nvidia-uvm"}
    for node in device_directory.iterdir():
        node.unlink()
    (device_directory / "dxg").touch()
    assert list_node_names() == {"dxg"}


def test_missing_uvm_node_is_created_before_the_child_starts(device_directory, monkeypatch):
    node = device_directory / "nvidia-uvm"
    monkeypatch.setattr(gpus, "_CUDA_INIT_PROGRAM", f"open({str(node)!r}, 'a').write('created')")
    node.unlink()
    gpus.prepare_child_gpu("cuda")
    gpus.prepare_child_gpu("cuda")
    assert node.read_text() == "created"


def test_serve_starts_a_worker_for_each_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    assert servers.build_embedded_worker_commands() == [
        ["worker", "--embedded"],
        ["worker", "--embedded", "--device=cuda:1", "--queue=infer", "--queue=train"],
    ]


@pytest.mark.parametrize("healthy_count", [2, 3])
def test_all_gpus_is_healthy_only_if_every_worker_is(monkeypatch, tmp_path, healthy_count):
    def supervise_processes(commands):
        assert [command[2] for command in commands] == [f"--device=cuda:{n}" for n in range(3)]
        for command in commands[:healthy_count]:
            Path(command[-1].removeprefix("--alive-file=")).touch()
        return nullcontext()

    monkeypatch.setattr(supervisor, "supervise_processes", supervise_processes)
    monkeypatch.setattr(servers, "time", Mock(**{"sleep.side_effect": [None, InterruptedError]}))
    with pytest.raises(InterruptedError):
        servers._supervise_gpu_workers([servers.Queue.INFER], tmp_path / "alive")
    assert (tmp_path / "alive").exists() == (healthy_count == 3)


def test_doctor_checks_every_gpu_or_the_selected_one(monkeypatch):
    def probe_onnx_runtime(device):
        if device == "cuda:1":
            raise DeviceFault("No provider.")

    def get_verdicts(device):
        findings = doctor.run_checks(device, needs_gpu=False)
        return {subject: finding.verdict for subject, finding in findings}

    monkeypatch.setattr(doctor._SiteChecker, "run_checks", lambda _: ())
    monkeypatch.setattr(doctor, "probe_gpu", lambda _: GpuStatus("Test GPU", 0))
    monkeypatch.setattr(doctor, "probe_onnx_runtime", probe_onnx_runtime)
    assert get_verdicts("auto") == {"gpu cuda:0": "ok", "gpu cuda:1": "note", "gpu cuda:2": "ok"}
    assert get_verdicts("cuda:1") == {"gpu": "FAIL"}


@pytest.mark.parametrize("stopped_site", ["embedded"], indirect=True)
def test_queue_page_api_and_metrics_show_the_device(stopped_site, monkeypatch):
    def report_status(device):
        worker = Worker(site, [INFER_QUEUE], device, None)
        worker._device_selector.update_device()
        worker._device_selector.update_gpu_memory()
        worker._report_status()

    site = stopped_site.site
    admin = users.add_user(site, "host", "long enough", admin=True)
    client = TestClient(create_app(site))
    client.post("/login", data={"username": "host", "password": "long enough"})
    client.headers["Authorization"] = f"Bearer {tokens.create_api_token(site, admin, 'test')}"
    monkeypatch.setattr(device_selection, "probe_gpu", lambda _: GpuStatus("Test GPU", 0))
    monkeypatch.setattr(device_selection, "probe_onnx_runtime", lambda _: None)
    report_status("cuda:1")
    [state] = client.get("/api/v1/queue").json()["workers"]
    assert (state["device"], state["gpu_memory_used_bytes"]) == ("cuda:1", 2**31)
    assert "NVIDIA L4 · 2.1 of 24.2 GB in use" in client.get("/admin/queue").text
    metrics, label = client.get("/metrics").text, f'worker="{state["name"]}"'
    assert f'worker_info{{device="cuda:1",gpu="NVIDIA L4",{label}}} 1.0' in metrics
    assert f"worker_gpu_memory_used_bytes{{{label}}} 2.147483648e+09" in metrics

    report_status("cuda:2")
    assert "NVIDIA GB10</div>" in client.get("/admin/queue").text
    assert "worker_gpu_memory_used_bytes{" not in client.get("/metrics").text

    monkeypatch.setattr(device_selection, "probe_gpu", Mock(side_effect=DeviceFault("Error 304.")))
    report_status("auto")
    assert "Models run on the CPU. Error 304." in client.get("/admin/queue").text

    report_status("cuda")
    page = client.get("/admin/queue").text
    assert "Accepts no job" in page and ">Error 304.<" in page
    assert "NVIDIA H100 80GB HBM3 · 1.1 of 85.5 GB in use" in page
    metrics = client.get("/metrics").text
    assert f"worker_accepts_jobs{{{label}}} 0.0" in metrics
    assert 'workers{queue="infer"} 0.0' in metrics
