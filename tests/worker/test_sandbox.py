"""Confinement, tested on files and sockets that the tests create, and a model's resource limits."""

import json
import os
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from benchmarks.stack import wait_until
from motionboard import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.inference_cost import Limits
from motionboard.evaluator.leaks.causal_order import build_causal_batches
from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.worker.handlers.checkpoint_scoring import score_checkpoint
from motionboard.worker.processes.spawn import Interrupted
from motionboard.worker.sandbox.process import Sandbox
from tests.support import checkpoints
from tests.support.checkpoints import build_constant, build_node, build_seeded_windows
from tests.support.recovery import is_alive
from tests.support.servers import find_descendants

# Tries operations that confinement must deny, and prints which of them succeed.
ATTEMPTS = """
import json, os, resource, socket, subprocess, sys
from pathlib import Path
from motionboard.worker.sandbox.confinement import confine_process

allowed, canary, port = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
mode = sys.argv[4]
outcomes = {"unconfined": confine_process([allowed], canary, gpu=mode == "gpu") if mode else None}
for name, attempt in {
    "its own file": allowed.read_text,
    "the canary": canary.read_text,
    "a listing": lambda: os.listdir(canary.parent),
    "writing": lambda: allowed.with_name("new").write_text(""),
    "truncating": lambda: allowed.write_text(""),
    "truncating while reading": lambda: os.open(allowed, os.O_RDONLY | os.O_TRUNC),
    "a thread's name": lambda: Path(f"/proc/self/task/{os.getpid()}/comm").write_text("cuda"),
    "mmap_min_addr": Path("/proc/sys/vm/mmap_min_addr").read_text,
    "a unix socket": lambda: socket.socket(socket.AF_UNIX).connect(f"{canary}.socket"),
    "chmod": lambda: canary.chmod(0o600),
    "the parent's settings": Path(f"/proc/{os.getppid()}/environ").read_bytes,
    "a signal": lambda: os.kill(os.getppid(), 0),
    "tcp": lambda: socket.create_connection(("127.0.0.1", port)),
    "udp": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("127.0.0.1", port)),
    "a program": lambda: subprocess.run([sys.executable, "-c", ""]),
    "a new limit": lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
}.items():
    try:
        attempt()
        outcomes[name] = True
    except (OSError, ValueError):
        outcomes[name] = False
print(json.dumps(outcomes))
"""


def test_confined_process_can_only_read_its_own_file(tmp_path):
    allowed, canary = tmp_path / "model", tmp_path / "truth"
    allowed.touch()
    canary.touch()
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server(f"{canary}.socket", family=socket.AF_UNIX),
    ):
        udp.bind(tcp.getsockname())
        command = [sys.executable, "-c", ATTEMPTS, allowed, canary, str(tcp.getsockname()[1])]
        outputs = [subprocess.check_output([*command, mode]) for mode in ("", "cpu", "gpu")]
    unconfined, confined, confined_for_gpu = map(json.loads, outputs)
    assert [name for name, succeeded in unconfined.items() if not succeeded] == ["unconfined"]
    assert [name for name, succeeded in confined.items() if succeeded] == ["its own file"]
    expected_for_gpu = ["its own file", "a thread's name", "mmap_min_addr"]
    assert [name for name, succeeded in confined_for_gpu.items() if succeeded] == expected_for_gpu


def test_confinement_fails_if_a_thread_is_running():
    program = (
        "import threading, time;"
        "from motionboard.worker.sandbox.confinement import confine_process;"
        "threading.Thread(target=time.sleep, args=(9,), daemon=True).start();"
        "print(confine_process([], None, gpu=False))"
    )
    assert b"could not be confined" in subprocess.check_output([sys.executable, "-c", program])


@pytest.fixture
def save_graph(tmp_path):
    def save(content):
        (tmp_path / "0").write_bytes(content)
        return [NamedFile("model.onnx", tmp_path / "0")]

    return save


def run_model(files, limits=None, **options):
    with Sandbox("cpu", limits or Limits(), trusted=False, **options).load(
        files, MULTI_PERSON, [3]
    ) as model:
        return model.predict(build_seeded_windows(3) + 100, [0, 1], centred=False)


def list_sandbox_children():
    """Return this process's sandbox children, excluding those of a shared site's worker."""
    descendants = find_descendants(psutil.Process(), "motionboard.worker.sandbox.child")
    return [child for child in descendants if child in psutil.Process().children()]


def test_child_environment_has_no_credentials(save_graph, monkeypatch):
    for name in "MOTIONBOARD_DATABASE_URL", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "hunter2")
    with Sandbox("cpu", Limits(), trusted=False).load(
        save_graph(checkpoints.build_zero_velocity_graph()), MULTI_PERSON, [3]
    ):
        [child] = list_sandbox_children()
        assert "hunter2" not in str(child.environ())
    assert not list_sandbox_children()


def test_infinite_loop_times_out(save_graph):
    with pytest.raises(Refusal, match=r"past its time limit.*0\.1 s a window"):
        run_model(
            save_graph(checkpoints.build_infinite_loop_graph()), Limits(seconds_per_window=0.1)
        )
    assert not list_sandbox_children()


def test_idle_time_does_not_count_toward_timeout(save_graph):
    sandbox = Sandbox("cpu", Limits(seconds_per_window=0.1), trusted=False)
    with sandbox.load(
        save_graph(checkpoints.build_zero_velocity_graph()), MULTI_PERSON, [3]
    ) as model:
        time.sleep(sandbox.limits.loading_seconds + 0.5)
        assert model.predict(build_seeded_windows(3), [0, 1], centred=False).any()


def test_memory_limit_stops_graph(save_graph):
    with pytest.raises(Refusal, match=r"out of memory.*4,000 MB"):
        run_model(save_graph(checkpoints.build_out_of_memory_graph()))


def test_stop_event_interrupts_model(save_graph):
    threading.Timer(1, (stop := threading.Event()).set).start()
    with pytest.raises(Interrupted):
        run_model(save_graph(checkpoints.build_infinite_loop_graph()), stop=stop)


def test_child_exits_with_its_parent(save_graph, tiny_benchmark):
    [model] = save_graph(checkpoints.build_infinite_loop_graph())
    model.path.rename(graph := model.path.with_name(model.name))
    command = "predict", graph, tiny_benchmark.get_download_path(), "-o", graph.with_name("out")
    parent = psutil.Popen([sys.executable, "-m", "motionboard", *command])
    wait_until(lambda: any(child.num_threads() > 1 for child in parent.children()), 60)
    [child] = parent.children()
    parent.kill()
    wait_until(lambda: not is_alive(child.pid))


def test_non_finite_output_is_refused(save_graph):
    nodes, constants = [build_node("Div", "x zero", "y")], [build_constant("zero", 0, np.float32)]
    with pytest.raises(Refusal, match="NaN or infinity"):
        run_model(save_graph(checkpoints.build_graph(nodes, constants)))


def test_error_message_cannot_reveal_test_window(save_graph, tiny_benchmark):
    nodes = [
        build_node("ReduceMax", "x", "maximum", keepdims=0),
        build_node("Cast", "maximum", "index", to=7),
        build_node("Gather", "table index", "offset"),
        build_node("Add", "x offset", "y"),
    ]
    files = save_graph(
        checkpoints.build_graph(nodes, [build_constant("table", np.zeros(50), np.float32)])
    )
    with pytest.raises(Refusal, match=r"idx=10\d"):
        run_model(files)
    with pytest.raises(Refusal, match="failed on a test window") as raised:
        run_model(files, canary_path=tiny_benchmark.get_download_path())
    assert "idx" not in str(raised.value)


def test_readable_canary_disables_sandbox(save_graph):
    with pytest.raises(Exception, match="no working sandbox"):
        run_model(save_graph(checkpoints.build_zero_velocity_graph()), canary_path=os.__file__)


def test_causal_batches_are_chronological_per_recording(synthetic_benchmark):
    batches, last_starts = build_causal_batches(list(synthetic_benchmark.scenes.values())), {}
    for batch in batches:
        starts = [(scene.recordings[index], scene.starts[index]) for scene, index in batch]
        assert len(dict(starts)) == len(starts)
        assert all(start > last_starts.get(recording, -1) for recording, start in starts)
        last_starts |= starts
    assert sum(map(len, batches)) == synthetic_benchmark.window_counts["test"]


def test_model_input_is_centred_on_observed_frames(save_graph, tiny_benchmark):
    result, _ = score_checkpoint(
        tiny_benchmark,
        save_graph(checkpoints.build_zero_output_graph()),
        Sandbox("cpu", Limits(), trusted=False),
        lambda *_: None,
    )
    park = tiny_benchmark.scenes["park"]
    centre = park.observed.mean(axis=(1, 2, 3)) * [1, 1, 0]
    distances = np.linalg.norm(park.future[:, :, 24] - centre[:, None, None], axis=-1)
    assert np.abs(centre).max() > 0.01
    assert result.value("gjpe", 1000, "park") == pytest.approx(1000 * distances.mean(), rel=1e-5)


def test_memorized_ground_truth_is_refused(save_graph, synthetic_benchmark):
    park = synthetic_benchmark.scenes["park"]
    centred = park.windows - park.observed.mean(axis=(1, 2, 3), keepdims=True) * [1, 1, 0]
    nodes = [
        build_node("Sub", "inputs x", "differences"),
        build_node("ReduceL2", "differences axes", "distances", keepdims=0),
        build_node("ArgMin", "distances", "nearest"),
        build_node("Gather", "answers nearest", "y"),
    ]
    constants = [
        build_constant("inputs", centred[:, :, :25], np.float32),
        build_constant("answers", centred[:, :, 25:], np.float32),
        build_constant("axes", [1, 2, 3, 4]),
    ]
    files = save_graph(checkpoints.build_graph(nodes, constants, (1, 3, 25, 18, 3)))
    with pytest.raises(Refusal, match="contain the ground truth"):
        score_checkpoint(
            synthetic_benchmark, files, Sandbox("cpu", Limits(), trusted=False), lambda *_: None
        )
