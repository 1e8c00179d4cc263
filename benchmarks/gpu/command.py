"""The command line, the data and the order of the checks."""

from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import torch
import typer

from benchmarks.gpu.checklist import Checklist
from benchmarks.gpu.service import ServiceChecks, export_graph
from benchmarks.gpu.steps import check_model
from benchmarks.stack import Installation
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.synthetic.archive import write_archive
from motionboard.evaluator.synthetic.dataset import write_raw_dataset
from motionboard.evaluator.synthetic.layouts import write_h36m
from motionboard.models.checkpoints.state_dicts import write_weights
from motionboard.models.device_faults import DeviceFault
from motionboard.models.devices import describe_device, select_device
from motionboard.models.factory import build_network
from motionboard.models.registry import MODELS
from motionboard.models.settings import Hyperparameters

_ARCHITECTURES = [name for name, model in MODELS.items() if model.network and "." not in name]
_DEFAULT_MODELS = {"cuda": [*_ARCHITECTURES, "humanmac.small"], "cpu": ["tandem", "dlow"]}
_LOG_TAIL_CHARACTERS = 4000

app = typer.Typer(add_completion=False)


class Part(StrEnum):
    SERVICE = "service"
    MODELS = "models"


@app.command()
def run_checks(
    data_directory: Annotated[
        Path | None,
        typer.Option(
            "--data",
            exists=True,
            file_okay=False,
            help="Recordings in MI-Motion's layout. Default: generated motion.",
        ),
    ] = None,
    device_name: Annotated[
        Literal["cuda", "cpu"],
        typer.Option("--device", help="cpu tests this command itself, at tiny sizes."),
    ] = "cuda",
    part: Annotated[Part | None, typer.Option(help="Default: both.")] = None,
    model_names: Annotated[
        list[str] | None,
        typer.Option("--model", help="For the models part. Repeatable. Default: all, on a GPU."),
    ] = None,
    timeout_s: Annotated[
        float, typer.Option("--timeout", help="Checks that are unfinished by then fail.")
    ] = 460,
) -> None:
    """Check and time the GPU path. The exit status is 1 if a check fails."""
    checklist = Checklist(timeout_s)
    with TemporaryDirectory() as directory, Installation(Path(directory, "home")) as site:
        try:
            device = select_device(device_name)
            scenes, solo, actions = _import_benchmarks(site.home, data_directory, device)
        except DeviceFault as fault:
            raise SystemExit(f"{fault} `--device cpu` tests this command without a GPU.") from None
        except MotionboardError as error:
            raise SystemExit(str(error)) from None
        counts = ", ".join(f"{count:,} {split}" for split, count in scenes.window_counts.items())
        print(f"torch {torch.__version__} on {describe_device(device)}. Windows: {counts}.")
        if part != Part.MODELS:
            print("\nThrough the service")
            with checklist.record_errors("The service"), site:
                _check_service(site, scenes, solo, device, checklist)
            if checklist.failures and site.log_path.exists():
                print(f"\nThe end of its log:\n{site.log_path.read_text()[-_LOG_TAIL_CHARACTERS:]}")
        if part != Part.SERVICE:
            print("\nEach model, in this process")
            for name in model_names or _DEFAULT_MODELS[device.type]:
                with checklist.record_errors(name):
                    check_model(name, (scenes, solo, actions), device, checklist)
    print(f"\nFinished in {checklist.elapsed_s:.0f} s.")
    if checklist.failures:
        raise SystemExit(f"Failed checks: {'; '.join(checklist.failures)}.")
    print("All checks passed.")


def _import_benchmarks(
    home: Path, data_directory: Path | None, device: torch.device
) -> tuple[Benchmark, Benchmark, Benchmark]:
    """Return a multi-person benchmark, and generated ones of HumanEva-I and of Human3.6M."""
    is_tiny = device.type == "cpu"
    if data_directory is None:
        # 17 recordings for each scene give 2,550 training windows.
        write_raw_dataset(
            data_directory := home.with_name("scenes"),
            test_frames=301 if is_tiny else 700,
            training_recordings=2 if is_tiny else 17,
        )
    write_archive(archive := home.with_name("solo.npz"), "humaneva", test_frames=80)
    takes = ["S5/walking_1", "S5/walking_2", "S1/walking_1", "S11/walking_1"]
    write_h36m(h36m := home.with_name("actions"), dict.fromkeys(takes, 340 if is_tiny else 2000))
    return (
        import_mi_motion(data_directory, home, "scenes", sealed=False),
        PRESETS["humaneva"].import_dataset(archive, home, "solo", sealed=False),
        PRESETS["h36m-256"].import_dataset(h36m, home, "actions", sealed=False),
    )


def _check_service(
    site: Installation,
    scenes: Benchmark,
    solo: Benchmark,
    device: torch.device,
    checklist: Checklist,
) -> None:
    service = ServiceChecks(site, device.type, checklist)
    timed_runs: dict[str, Hyperparameters] = {"socialtgcn": {}, "tandem": {}}
    resumed_run: Hyperparameters = {"epochs": 8}
    if device.type == "cpu":
        resumed_run |= {"windows_per_epoch": 64, "batch_size": 8}
        timed_runs = {"tandem": resumed_run | {"epochs": 1}}
    weights_path = service.check_resume(scenes, "tandem", resumed_run)
    graph_path = export_graph(scenes, weights_path)
    # STARS takes noise, which must be the same on both devices.
    stars = build_network(MODELS["stars.small"], protocol=solo.protocol)
    write_weights(stars_path := weights_path.with_stem("stars.small"), stars.state_dict(), {})
    for model, settings in timed_runs.items():
        with checklist.record_errors(f"{model}'s run"):
            service.measure_run(scenes, model, settings)
    service.check_parity([(scenes, weights_path), (scenes, graph_path), (solo, stars_path)])
