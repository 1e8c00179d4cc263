"""The `models`, `predict` and `starter` commands."""

import shlex
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from motionboard.cli.common import (
    BenchmarkName,
    Device,
    Server,
    fetch_benchmark,
    validate_output_path,
)
from motionboard.evaluator.inference_cost import CODE_LIMITS, NOISE_SEED, Limits, format_cost


def list_models() -> None:
    """List the built-in models."""
    from motionboard.models.registry import MODELS

    width = max(map(len, MODELS))
    for model in MODELS.values():
        print(f"{model.name:<{width}}  {model.summary}")


def write_starter_package(
    benchmark: BenchmarkName,
    directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", file_okay=False)],
    server: Server = None,
) -> None:
    """Write a small code package that trains and predicts on a benchmark."""
    from motionboard.local_scoring import open_source
    from motionboard.starter import write_starter

    if not server:
        fetch_benchmark(benchmark)
    path = write_starter(directory, benchmark, open_source(benchmark, server=server).protocol)
    print(f"Wrote {path}")
    print(f"Train it with: {shlex.join(['python', str(path), *([server] if server else [])])}")


def run_prediction(
    checkpoint: Annotated[
        list[Path],
        typer.Argument(
            metavar="CHECKPOINT...",
            help="A weights file, ONNX graphs, a code package, or a model that has no weights.",
        ),
    ],
    inputs: Annotated[Path, typer.Argument(metavar="INPUTS.npz", exists=True, dir_okay=False)],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.npz", dir_okay=False)],
    frames: Annotated[
        int | None,
        typer.Option(help="Multi-person frames to predict, such as 25 or 50. Default: all."),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, help="The noise seed. Default: the server's.")
    ] = NOISE_SEED,
    centre: Annotated[
        bool,
        typer.Option(
            "--centre",
            help="Centre each window, as the server does. For code, this is always on.",
        ),
    ] = False,
    device: Device = "auto",
    memory_mb: Annotated[
        int | None, typer.Option(min=1000, help="The memory limit. Default: a site's.")
    ] = None,
    seconds_per_window: Annotated[
        float | None,
        typer.Option(min=0.01, help="The time limit of ONNX or code. Default: a site's."),
    ] = None,
) -> None:
    """Run a checkpoint or code on a file of inputs, in the sandbox that the server uses."""
    from motionboard.evaluator.baselines import PARAMETER_FREE_BASELINES, predict_parameter_free
    from motionboard.evaluator.errors import (
        MotionboardError,
        Refusal,
        format_alternatives,
        format_list,
    )
    from motionboard.evaluator.formats.checkpoint_detection import check_checkpoint
    from motionboard.evaluator.formats.code_package import open_package, read_directory
    from motionboard.evaluator.formats.inputs import ARGUMENT_ORDER_ADVICE, read_inputs
    from motionboard.evaluator.formats.npy import NamedFile
    from motionboard.evaluator.formats.prediction_sources import list_named_files
    from motionboard.evaluator.formats.writing import write_atomically
    from motionboard.progress import show_progress_bar
    from motionboard.worker.processes.gpus import has_nvidia_driver
    from motionboard.worker.sandbox import prediction_writer
    from motionboard.worker.sandbox.code_model import load_code
    from motionboard.worker.sandbox.process import ModelProxy, Sandbox, describe_missing_graphs

    validate_output_path(output, inputs, *checkpoint)
    inputs_file = read_inputs(NamedFile(inputs.name, inputs))
    protocol, scenes = inputs_file.protocol, list(inputs_file.scenes)
    if frames not in (None, protocol.future) and len(protocol.frame_counts) == 1:
        raise MotionboardError(f"{protocol.dataset} has {protocol.future} frames; omit --frames.")
    if (frame_count := protocol.future if frames is None else frames) not in protocol.frame_counts:
        raise MotionboardError(
            f"--frames must be {format_alternatives(protocol.frame_counts)} for these inputs."
        )

    def create_sandbox(defaults: Limits) -> Sandbox:
        limits = replace(
            defaults,
            memory_mb=memory_mb or defaults.memory_mb,
            seconds_per_window=seconds_per_window or defaults.seconds_per_window,
        )
        return Sandbox(device, limits, trusted=True, allows_unconfined_code=True)

    predict: prediction_writer.Predict
    model: ModelProxy | None = None
    batch_size = prediction_writer.DEFAULT_BATCH_SIZE
    with ExitStack() as stack:
        if len(checkpoint) == 1 and (name := str(checkpoint[0])) in PARAMETER_FREE_BASELINES:
            baseline = partial(predict_parameter_free, name, protocol)
            predict = lambda observed, _: baseline(observed)[:, :, :frame_count]  # noqa: E731
        elif package := (
            read_directory(checkpoint[0])
            if len(checkpoint) == 1 and checkpoint[0].is_dir()
            else stack.enter_context(open_package(files := list_named_files(checkpoint)))
        ):
            loading = load_code(create_sandbox(CODE_LIMITS), package, protocol, _print_output)
            model = code = stack.enter_context(loading)
            if code.confinement_error:
                print(f"Note: The code is not confined: {code.confinement_error}", file=sys.stderr)
            batch_size = code.get_batch_size(max(map(inputs_file.count_persons, scenes)))
            predict = partial(model.predict, centred=True, frames=frame_count, seed=seed)
        elif check_checkpoint(files):
            person_counts = map(inputs_file.count_persons, scenes)
            model = loaded = stack.enter_context(
                create_sandbox(Limits()).load(files, protocol, person_counts)
            )
            scenes = [key for key in scenes if inputs_file.count_persons(key) in loaded.persons]
            predict = partial(model.predict, centred=centre, frames=frame_count, seed=seed)
        else:
            names = format_list(file.name for file in files) or "The directory"
            raise Refusal.from_mismatch(
                f"{names} is not a checkpoint",
                expected="a safetensors, torch or ONNX file, or a code package",
                fix=ARGUMENT_ORDER_ADVICE,
            )
        progress = stack.enter_context(show_progress_bar("Predicting"))
        write_atomically(
            output,
            partial(
                prediction_writer.write_predictions,
                inputs_file,
                scenes,
                predict,
                progress,
                batch_size=batch_size,
            ),
        )
    if model:
        print(f"Ran {model.cost['architecture']}: {format_cost(model.cost)}")
        if device == "auto" and model.cost["device"] == "cpu" and has_nvidia_driver():
            print("Note: The GPU was not used. `motionboard doctor` says why.", file=sys.stderr)
    if skipped_scenes := [key for key in inputs_file.scenes if key not in scenes]:
        cause = describe_missing_graphs(map(inputs_file.count_persons, skipped_scenes))
        print(f"Note: Left out {format_list(skipped_scenes)}. {cause}", file=sys.stderr)
    print(f"Wrote {output}")


def _print_output(chunk: bytes) -> None:
    """Copy what the code printed to stderr, without the escape sequences of terminals."""
    sys.stderr.write(chunk.decode(errors="replace").replace("\x1b", "?"))
