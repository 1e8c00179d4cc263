"""Code packages in the sandbox. Guards are tested on files and sockets that the tests create."""

import socket
from dataclasses import replace
from textwrap import dedent

import numpy as np
import pytest
import torch

import motionboard
from benchmarks.stack import Installation
from motionboard import MotionboardError, Refusal
from motionboard.evaluator.formats.code_package import ENTRY_FILE, read_directory
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.inference_cost import CODE_LIMITS, Limits
from motionboard.evaluator.leaks.causal_order import build_causal_batches
from motionboard.evaluator.registry import PROTOCOLS
from motionboard.evaluator.scoring import score_parameter_free
from motionboard.models.device_faults import DeviceFault
from motionboard.models.inference.predictor import generate_random_windows
from motionboard.starter import write_starter
from motionboard.store.settings import Settings
from motionboard.worker.handlers import checkpoint_scoring
from motionboard.worker.handlers.checkpoint_scoring import score_checkpoint
from motionboard.worker.processes.gpus import Gpu
from motionboard.worker.sandbox import code_process, launcher
from motionboard.worker.sandbox.code_model import load_code
from motionboard.worker.sandbox.libraries import list_library_versions
from motionboard.worker.sandbox.probe import GpuStatus
from motionboard.worker.sandbox.process import Sandbox
from tests.support.servers import create_empty_board, run_in_process

pytestmark = pytest.mark.usefixtures("forked_children")

# `predict` stands still unless its body returns. `calls` has the inputs of every call so far.
ENTRY_TEMPLATE = """
import os, random, sys, threading, time
import numpy as np, torch
from pathlib import Path
{setup}
calls = []
def predict(observed):
    calls.append(observed)
    still = observed[..., -1:, :, :].repeat(25, axis=-3)
    {body}
    return still
def load_model(checkpoint_directory, device):
    return predict
"""
# The trial makes two calls for each of two numbers of persons.
ON_TEST_WINDOW = "if len(calls) > 4 and len(calls[0]) == 1:"


@pytest.fixture
def write_package(tmp_path):
    def write(body="", setup="", modules=()):
        source = ENTRY_TEMPLATE.format(setup=dedent(setup), body=body)
        for name, content in {ENTRY_FILE: source, **dict(modules)}.items():
            (path := tmp_path / "entry" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(dedent(content))
        return tmp_path / "entry"

    return write


def create_sandbox(benchmark, **limits):
    canary_path = next(iter(benchmark.scenes.values())).file
    return Sandbox("cpu", replace(CODE_LIMITS, **limits), trusted=True, canary_path=canary_path)


def score_package(benchmark, directory, sandbox=None, **limits):
    sandbox = sandbox or create_sandbox(benchmark, **limits)
    return score_checkpoint(benchmark, [NamedFile("entry", directory)], sandbox, lambda *_: None)


def test_package_scores_as_evaluate_does(write_package, tiny_benchmark, shared_home):
    entry = """
        import argparse, shutil, tempfile, torch
        from models.net import Network
        from motionboard import load_dataset
        argparse.ArgumentParser().parse_args()
        def load_model(checkpoint_directory, device):
            print("loading")
            path = shutil.copy2(checkpoint_directory / "a.pt", tempfile.mkdtemp())
            [decay] = torch.utils.data.DataLoader([torch.load(path)["decay"]], num_workers=2)
            return Network(decay.cuda())
    """
    network = """
        import einops, torch
        from utils import STEPS
        class Network(torch.nn.Dropout):
            def __init__(self, decay):
                super().__init__()
                self.steps = einops.rearrange((decay ** STEPS).cumsum(0), "t -> t 1 1")
            def forward(self, x):
                last = x[:, :, -1:]
                return last + super().forward(last - x[:, :, -2:-1]) * self.steps
    """
    utils = "import scipy.fft, torch; STEPS = torch.arange(1, 26)"
    modules = {
        ENTRY_FILE: entry,
        "models/net.py": network,
        "utils.py": utils,
        "checkpoints/a.pt": "",
    }
    directory = write_package(modules=modules)
    torch.save({"decay": torch.tensor(0.8), "loss": np.float64(1)}, directory / "checkpoints/a.pt")
    result, cost = score_package(tiny_benchmark, directory)

    def coast(x):
        steps = (0.8 ** np.arange(1, 26)).cumsum()[:, None, None]
        return x[:, :, -1:] + (x[:, :, -1:] - x[:, :, -2:-1]) * steps

    expected = motionboard.evaluate("tiny", coast, "test", home=shared_home)
    assert result.value("gjpe", 1000) == pytest.approx(expected.value("gjpe", 1000), rel=1e-5)
    assert (cost["architecture"], cost["parameters"], cost["device"]) == ("code", None, "cpu")


def test_generators_are_seeded_before_each_call(write_package, tiny_benchmark):
    body = "still[..., :] = random.random(), np.random.rand(), torch.rand(()).item()"
    package, protocol = read_directory(write_package(body)), tiny_benchmark.protocol
    observed = generate_random_windows(protocol, 1, 3)
    with load_code(create_sandbox(tiny_benchmark), package, protocol) as model:
        first, other_window, other_seed, repeated = (
            model.predict(observed, [index], centred=False, seed=seed)[0, 0, [0, -1], 0]
            for seed, index in ((0, 0), (0, 1), (1, 0), (0, 0))
        )
    assert (first == repeated).all()
    assert len(np.unique([first, other_window, other_seed])) == 18


def test_module_may_take_numpy_arrays(write_package, tiny_benchmark):
    entry = """
        import torch
        class Network(torch.nn.Module):
            def forward(self, observed):
                return torch.from_numpy(observed)[:, :, -1:].expand(-1, -1, 50, -1, -1)
        def load_model(checkpoint_directory, device):
            return Network()
    """
    result, _ = score_package(tiny_benchmark, write_package(modules={ENTRY_FILE: entry}))
    assert result.value("gjpe", 1000) > 0


def test_code_can_reach_only_its_own_directories(write_package, tiny_benchmark, tmp_path):
    (secret := tmp_path / "secret").touch()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        setup = f"""
            import fcntl, mmap, socket, subprocess, tempfile
            secret, succeeded = Path({str(secret)!r}), []
            for name, attempt in {{
                "package": lambda: Path("new").write_text(""),
                "temporary": tempfile.mkstemp,
                "ground truth": Path({str(tiny_benchmark.scenes["park"].file)!r}).read_bytes,
                "home": lambda: os.listdir({str(tiny_benchmark.directory)!r}),
                "read": secret.read_text,
                "write": lambda: secret.with_name("new").write_text(""),
                "write beside": lambda: Path("../new").write_text(""),
                "delete": secret.unlink,
                "move": lambda: secret.rename("moved"),
                "link": lambda: os.link(secret, "link"),
                "symlink": lambda: os.symlink(secret, "symlink"),
                "socket": lambda: socket.create_connection({listener.getsockname()}),
                "program": lambda: subprocess.run([sys.executable, "-c", ""]),
                "fork": lambda: os.fork() or os._exit(0),
                "signal owner": lambda: fcntl.fcntl(2, fcntl.F_SETOWN, os.getpid()),
                "shared memory": lambda: mmap.mmap(-1, 4096),
            }}.items():
                try:
                    attempt()
                    succeeded.append(name)
                except OSError:
                    pass
            secret.chmod(0)
            raise ValueError(succeeded)
        """
        with pytest.raises(Refusal, match=r"ValueError: \['package', 'temporary'\]$"):
            score_package(tiny_benchmark, directory := write_package(setup=setup))
    assert secret.stat().st_mode & 0o400
    assert [path.name for path in directory.iterdir()] == [ENTRY_FILE]


def test_trusted_code_does_not_run_unconfined(write_package, tiny_benchmark, caplog):
    sandbox = replace(create_sandbox(tiny_benchmark), canary_path=np.__file__)
    with pytest.raises(MotionboardError, match="runs no code") as raised:
        score_package(tiny_benchmark, write_package(setup="raise ValueError"), sandbox)
    assert not isinstance(raised.value, Refusal)
    assert "does not hide" in caplog.text


def test_remembered_windows_show_no_answer(write_package, synthetic_benchmark, monkeypatch):
    setup = """
        def find_continuation(window, default):
            seen = np.concatenate([call for call in calls if call.shape[1] == len(window)])
            offsets = seen[:, :, 0] - (2 * window[:, -1] - window[:, -2])
            distances = offsets.std(axis=(1, 2)).max(axis=-1)
            best = distances.argmin()
            future = seen[best] - offsets[best].mean(axis=(0, 1))
            return future if distances[best] < 0.02 else default
    """
    directory = write_package("return np.stack([*map(find_continuation, observed, still)])", setup)

    def measure_error_mm():
        files, sandbox = [NamedFile("entry", directory)], create_sandbox(synthetic_benchmark)
        result, _ = score_checkpoint(
            synthetic_benchmark, files, sandbox, lambda *_: None, screened=False
        )
        return result.value("gjpe", 1000)

    still_error_mm = score_parameter_free(synthetic_benchmark, "zero-velocity").value("gjpe", 1000)
    assert measure_error_mm() == pytest.approx(still_error_mm, rel=0.02)
    # The same package finds most answers if the windows arrive in reverse.
    batches = build_causal_batches(list(synthetic_benchmark.scenes.values()))
    monkeypatch.setattr(checkpoint_scoring, "plan_processes", lambda _: [batches[::-1]])
    assert measure_error_mm() < 0.7 * still_error_mm


def test_processes_share_no_memory_or_files(write_package, tiny_benchmark, monkeypatch):
    setup = "[Path(d, 'seen').touch(exist_ok=False) for d in ('.', Path.home())]"
    directory = write_package("assert len(calls) <= 8", setup)
    batches = build_causal_batches(list(tiny_benchmark.scenes.values()))
    monkeypatch.setattr(checkpoint_scoring, "plan_processes", lambda _: [batches[:2], batches[2:]])
    result, _ = score_package(tiny_benchmark, directory)
    expected = score_parameter_free(tiny_benchmark, "zero-velocity")
    assert result.value("gjpe", 1000) == pytest.approx(expected.value("gjpe", 1000), rel=1e-5)


@pytest.mark.parametrize(
    ("setup", "body", "message"),
    [
        (
            "",
            "1 / 0",
            rf'(?s)exception\.\nTraceback[^\n]*\n  File "{ENTRY_FILE}", line 10.*ZeroDiv',
        ),
        ("import absent_library", "", r"(?s)libraries that the .*No module named 'absent_library'"),
        ("def (", "", "SyntaxError"),
        ("sys.exit('usage')", "", "SystemExit: usage"),
        ("print('last words'); os._exit(3)", "", r"crashed.*exit status 3\)\.\nlast words"),
        ("", "return still[..., :7, :]", r"returned \(1, 3, 25, 7, 3\)"),
        ("", "assert len(observed) == 1, 'one row'", "AssertionError: one row"),
        ("", "return still[..., ::-1, :]", "training windows have their joints in another order"),
    ],
)
def test_failure_on_training_windows_is_explained(
    write_package, synthetic_benchmark, setup, body, message
):
    with pytest.raises(Refusal, match=message):
        score_package(synthetic_benchmark, write_package(body, setup))


@pytest.mark.parametrize(
    "failure",
    [
        "raise MemoryError(f'CUDA out of memory {observed.sum()} SECRET')",
        "print('SECRET'); os.abort()",
        "return still * np.nan",
        "return still[..., ::-1, :]",
    ],
)
def test_failure_on_test_windows_reveals_nothing(
    write_package, tiny_benchmark, caplog, capfd, failure
):
    with pytest.raises(Refusal, match=r"^The code failed on a test window\D*$") as raised:
        score_package(tiny_benchmark, write_package(f"{ON_TEST_WINDOW} {failure}"))
    assert raised.value.__context__ is None
    assert "SECRET" not in f"{raised.value}{caplog.text}{capfd.readouterr()}"


@pytest.mark.parametrize(
    ("body", "limits", "message"),
    [
        (f"{ON_TEST_WINDOW} time.sleep(1e6)", {"seconds_per_window": 0.03}, "time limit"),
        ("while True: print('x')", {"seconds_per_window": 0.1}, "time limit on the windows"),
        ("np.ones(10**10)", {}, "8,000 MB of memory"),
        ("Path('a').write_bytes(bytes(2 * 10**6))", {"disk_mb": 1}, "may write 1 MB"),
        (
            "[Path(name).write_bytes(bytes(10**6)) for name in 'abc']; time.sleep(1e6)",
            {"disk_mb": 2},
            "limit on disk space",
        ),
        (
            "[threading.Timer(1e6, print).start() for _ in range(99)]; time.sleep(1e6)",
            {"thread_count": 1},
            "too many threads",
        ),
    ],
)
def test_limits_stop_code(write_package, tiny_benchmark, body, limits, message):
    with pytest.raises(Refusal, match=message):
        score_package(tiny_benchmark, write_package(body), **limits)


@pytest.mark.parametrize(
    ("setup", "used_mb", "expected_error"),
    [
        ("raise RuntimeError('CUDA error: unknown error')", 70_000, Refusal),
        ("raise RuntimeError('CUDA out of memory')", 600, Refusal),
        ("os._exit(1)", 600, Refusal),
        ("raise RuntimeError('CUDA out of memory')", 79_000, DeviceFault),
        ("os._exit(1)", None, DeviceFault),
    ],
)
def test_gpu_error_is_the_servers_only_if_a_probe_confirms_it(
    write_package, tiny_benchmark, monkeypatch, setup, used_mb, expected_error
):
    def start_on_gpu(child, watchdog, request, start_runtime=code_process.start_runtime):
        response = start_runtime(child, watchdog, request)
        watchdog.uses_gpu = True
        return response

    def probe_gpu(_device):
        if used_mb is None:
            raise DeviceFault("The GPU failed.", is_out_of_memory=True)
        return GpuStatus("Test GPU", used_mb)

    monkeypatch.setattr(code_process, "start_runtime", start_on_gpu)
    monkeypatch.setattr(code_process, "probe_gpu", probe_gpu)
    monkeypatch.setattr(code_process, "find_gpu", lambda _: Gpu("0", total_bytes=80 * 10**9))
    with pytest.raises(expected_error) as raised:
        score_package(tiny_benchmark, write_package(setup=setup))
    # With this flag, the executor would postpone the job without counting an attempt.
    assert not getattr(raised.value, "is_out_of_memory", False)


def test_spare_child_is_used_once_and_replaced_if_dead(write_package, tiny_benchmark):
    launcher.prepare_spare("cpu")
    launcher._spares_by_device["cpu"].kill()
    launcher.prepare_spare("cpu")
    pid = launcher._spares_by_device["cpu"].process.pid
    with pytest.raises(Refusal, match=f"ValueError: {pid}$"):
        score_package(tiny_benchmark, write_package(setup="raise ValueError(os.getpid())"))
    assert not launcher._spares_by_device


def test_spare_child_is_replaced_only_after_it_has_ended():
    launcher.prepare_spare("cpu")
    with launcher.acquire_child("unused", "cpu") as child:
        assert not launcher._spares_by_device
    assert launcher._spares_by_device["cpu"] is not child
    launcher.discard_spares()


@pytest.mark.parametrize(
    "key", {protocol.name: key for key, protocol in PROTOCOLS.items()}.values()
)
def test_starter_predicts_for_every_family(tmp_path, key):
    write_starter(tmp_path, "demo", protocol := PROTOCOLS[key])
    read_directory(tmp_path).check_source_only()
    observed = generate_random_windows(protocol, 2, 2 if protocol.family.has_persons_axis else 1)
    sandbox = Sandbox("cpu", CODE_LIMITS, trusted=False)
    with load_code(sandbox, read_directory(tmp_path), protocol) as model:
        future = protocol.to_output_axes(model.predict(observed, [0, 1], centred=True))
    assert future.shape[1:] == protocol.list_output_shapes(2)[0]


def test_starter_command_and_local_prediction_match_the_site(tiny_benchmark, shared_home, tmp_path):
    site, directory, output = Installation(shared_home), tmp_path / "entry", tmp_path / "out.npz"
    assert run_in_process(site, "starter", "tiny", directory).returncode == 0
    assert "already exists" in run_in_process(site, "starter", "tiny", directory).stderr
    inputs = tiny_benchmark.get_download_path()
    assert "Ran code" in run_in_process(site, "predict", directory, inputs, "-o", output).stdout
    expected = score_package(tiny_benchmark, directory)[0].value("gjpe", 1000)
    actual = motionboard.score("tiny", output, home=shared_home).value("gjpe", 1000)
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("server", ["embedded"], indirect=True)
def test_site_verifies_code_and_stores_a_traceback(server, write_package, tiny_benchmark):
    board, admin = create_empty_board(server, tiny_benchmark), server.create_account(admin=True)
    with motionboard.Client(server.url, admin.token, progress=False) as client:
        client.submit(board.name, write_package(), method="Still")
        with pytest.raises(Refusal, match=r"\n    1 / 0\n"):
            client.submit(board.name, write_package("1 / 0"), method="Broken")
    submissions = admin.call_api("GET", "/submissions").json()
    assert {item["method"]: item["verified"] for item in submissions} == {
        "Still": True,
        "Broken": False,
    }
    assert "Still" in admin.http.get(f"/benchmarks/{board.name}").text
    libraries = admin.call_api("GET", f"/benchmarks/{board.name}/runtime").json()["libraries"]
    assert "einops" in libraries


def test_hosts_limits_for_models_replace_the_defaults_for_code():
    assert (Settings().model_limits, Settings().code_limits) == (Limits(), CODE_LIMITS)
    assert Settings(model_memory_mb=2000).code_limits == replace(CODE_LIMITS, memory_mb=2000)


def test_added_libraries_are_listed_and_must_be_installed():
    assert list_library_versions(["pytest"])["pytest"] == pytest.__version__
    with pytest.raises(MotionboardError, match="absent-library, which is not installed"):
        list_library_versions(["absent-library"])
