"""Time every command in a new process, at two input sizes."""

import compileall
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

import motionboard
from benchmarks import small_data
from benchmarks.measure import print_result
from benchmarks.speed import code_uploads, datasets
from benchmarks.stack import MOTIONBOARD_EXECUTABLE, Installation, wait_until
from motionboard.evaluator.benchmark import Benchmark, open_benchmark
from motionboard.evaluator.multi_person.presets import MI_MOTION
from motionboard.evaluator.synthetic import layouts
from motionboard.evaluator.synthetic.archive import write_archive

_TRAINING_RECORDINGS_PER_SCENE = 60


def measure_commands() -> None:
    """Time the commands. This writes 15 GB of temporary files."""
    # Compile the source, as pip does when it installs the package.
    package = Path(motionboard.__file__).parent
    for directory in package, *package.glob("*/"):
        compileall.compile_dir(directory, quiet=1)
    with TemporaryDirectory() as directory_name, Installation(Path(directory_name, "home")) as site:
        print("\nCommands that do not depend on input size")
        _measure_starts(site)
        _measure_accounts(site)
        _measure_training(site)
    for name, scale in datasets.SCALES.items():
        with (
            TemporaryDirectory() as directory_name,
            Installation(Path(directory_name, "home")) as site,
        ):
            print(f"\nCommands, {name}")
            _measure_data(site, scale)
            _measure_maintenance(site)
            _measure_other_imports(site, scale)


def _measure_starts(site: Installation) -> None:
    for command in "--version", "--help", "models":
        _time_command(site, command)
    _time_start("serve, the first time", site.start_server)
    _time_start("serve, later", site.start_server)

    def start_ready_worker() -> subprocess.Popen[bytes]:
        process = site.start_worker("--alive-file", str(alive_file := site.home / "alive"))
        wait_until(alive_file.exists)
        return process

    _time_start("worker", start_ready_worker)
    with Installation(site.home.with_name("demo")) as demo:
        _time_start("demo, the first time", lambda: demo.start_server(command="demo"))


def _measure_accounts(site: Installation) -> None:
    for command in "add", "password", "reset-link", "allow-code", "suspend", "admin":
        _time_command(site, f"user {command}", "lab")
    _time_command(site, "user invite")
    _time_command(site, "user invitations")
    _time_command(site, "user uninvite", 1)
    site.run_command("user", "add", "leaver").check_returncode()
    _time_command(site, "user delete", "leaver", "--yes")


def _measure_training(site: Installation) -> None:
    """Time a one-step run, which is nearly all start-up. models.py times the training steps."""
    raw_directory = small_data.write_raw_directory(site.home.parent)
    for number in 0, 1:
        small_data.save_recording(raw_directory, "S0", number)
    site.run_command(
        "import", "mi-motion", raw_directory, "--name", "small", "--no-sealed"
    ).check_returncode()
    _time_command(site, "user allow", "lab", "small")
    _time_command(site, "rules", "small", "--team-size", 3)
    site.create_admin()
    arguments = "small", "--epochs", 1, "--reference"
    _time_command(site, "train mrt", *arguments, label_suffix=" --reference, one step")
    _time_command(site, "promote", 1)


def _measure_data(site: Installation, scale: int) -> None:
    raw_directory, output = (
        _write_mi_motion(site.home.with_name("raw"), scale),
        site.home.with_name("inputs.npz"),
    )
    _time_command(site, "import mi-motion", raw_directory, "--name", "big")
    benchmark = open_benchmark(site.home, "big")
    print_result("Windows", ", ".join(f"{n:,} {key}" for key, n in benchmark.window_counts.items()))
    _time_command(
        site, "inputs", "big", "-o", output, "--split", "train", label_suffix=" --split train"
    )
    _time_command(site, "score", "big", benchmark.sample_path)
    _measure_local_workflow(site, benchmark)
    token = site.create_admin()
    entry = "big", benchmark.sample_path, "--method", "Timed"
    _time_command(site, "submit", *entry, label_suffix=", a board's first")
    _time_command(site, "submit", *entry, label_suffix=", later")
    web_server = site.start_server()
    site.wait_until_idle()
    _time_command(
        site,
        "inputs",
        "big",
        "-o",
        output,
        "--server",
        site.url,
        token=token,
        label_suffix=" --server",
    )
    _time_command(
        site, "submit", *entry, "--server", site.url, token=token, label_suffix=" --server"
    )
    _time_command(site, "benchmarks --server", site.url)
    site.wait_until_idle()
    _stop_process(web_server)
    _time_start("serve, with this data", site.start_server)


def _measure_local_workflow(site: Installation, benchmark: Benchmark) -> None:
    """Time the commands with which a researcher runs, validates and compares models."""
    name, directory = benchmark.name, site.home.parent
    _time_command(site, "benchmarks")
    _time_command(site, "starter", name, package := directory / "entry")
    code_uploads.save_untrained_weights(package)
    inputs, predictions = directory / "test.npz", directory / "predictions.npz"
    _time_command(site, "inputs", name, "-o", inputs)
    _time_command(site, "predict", package, inputs, "-o", predictions, label_suffix=", code")
    files = benchmark.sample_path, predictions
    _time_command(site, "score --seeds", name, *files)
    _time_command(site, "compare", name, *files)
    _time_command(site, "compare --html", directory / "report.html", name, *files)
    site.run_command("inputs", name, "-o", inputs, "--split", "validation").check_returncode()
    with np.load(inputs) as arrays:
        np.savez(
            predictions,
            **{
                key: arrays[key][:, :, -1:].repeat(25, 2)
                for key in arrays
                if key in benchmark.scenes
            },
        )
    for label_suffix in ", the first time", ", later":
        _time_command(
            site, "score --split validation", name, predictions, label_suffix=label_suffix
        )


def _measure_maintenance(site: Installation) -> None:
    _time_command(site, "doctor")
    _time_command(site, "backup", file := site.home.with_name("site.zip"))
    print_result("Backup size", f"{file.stat().st_size / 1e6:,.0f} MB")
    shutil.rmtree(site.home)
    _time_command(site, "restore", file)


def _measure_other_imports(site: Installation, scale: int) -> None:
    """Time an importer of each file layout. stochastic.py times that of `h36m`."""
    source = site.home.with_name("sources")
    takes = (f"S{s}/eating_{n}" for s in (1, 5, 11) for n in (1, 2))
    layouts.write_h36m(source / "h36m-256", dict.fromkeys(takes, 500 * scale))
    recordings = (
        f"{s}/a/{n}" for s in ("ACCAD", "SFU", "BioMotionLab_NTroje") for n in range(scale)
    )
    layouts.write_amass(source / "amass", dict.fromkeys(recordings, 2000))
    layouts.write_3dpw(source / "3dpw", {f"test/walk{n}": 1000 for n in range(2 * scale)})
    layouts.write_somof(source / "somof", recording_count=2 * scale)
    layouts.write_cmu_umpm(source / "cmu-umpm", window_count=20 * scale)
    for preset in sorted(path.name for path in source.iterdir()):
        _time_command(site, f"import {preset}", source / preset, "--name", preset)
    write_archive(
        archive := source / "takes.npz", "humaneva", recordings_per_action=2 * scale, seed=7
    )
    _time_command(site, "import humaneva", archive, "--name", "takes")
    _time_command(site, "describe", directory := datasets.ensure_custom_files(scale))
    _time_command(site, "import custom", directory, "--name", "own")


def _write_mi_motion(raw_directory: Path, scale: int) -> Path:
    """Write a raw dataset whose further training recordings are hard links to one in each scene."""
    shutil.copytree(datasets.ensure_mi_motion_files(scale), raw_directory, copy_function=os.link)
    for code in MI_MOTION.test_numbers:
        for number in range(100, 100 + _TRAINING_RECORDINGS_PER_SCENE * scale):
            (raw_directory / code / f"{code}_{number}.npy").hardlink_to(
                raw_directory / code / f"{code}_0.npy"
            )
    return raw_directory


def _time_command(
    site: Installation, command: str, *arguments: object, label_suffix: str = "", token: str = ""
) -> None:
    runner = (
        sys.executable,
        "-P",
        Path(__file__).with_name("command_usage.py"),
        MOTIONBOARD_EXECUTABLE,
    )
    run = subprocess.run(
        list(map(str, (*runner, *command.split(), *arguments))),
        env=site.environment | {"MOTIONBOARD_TOKEN": token},
        input="",
        capture_output=True,
        text=True,
    )
    if run.returncode:
        raise RuntimeError(f"{command} failed: {run.stderr}")
    _report_usage(command + label_suffix, *map(float, run.stdout.split()))


def _time_start(label: str, start: Callable[[], subprocess.Popen[bytes]]) -> None:
    """Time `start` until the process is ready. CPU time and memory exclude its children."""
    start_time = time.perf_counter()
    process = start()
    wall_s, ready_process = time.perf_counter() - start_time, psutil.Process(process.pid)
    _report_usage(
        label, wall_s, sum(ready_process.cpu_times()[:2]), ready_process.memory_info().rss / 1e6
    )
    _stop_process(process)


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    """Stop `process` with SIGTERM, so that it also stops its embedded worker."""
    process.terminate()
    process.wait()


def _report_usage(label: str, wall_s: float, cpu_s: float, peak_mb: float) -> None:
    print_result(label, f"{wall_s:.2f} s; {cpu_s:.2f} s of CPU; {peak_mb:.0f} MB")
