"""The sandbox's child process. It opens the model's files only after reporting confinement."""

import gc
import os
import resource
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.registry import get_protocol
from motionboard.models.device_faults import DeviceFault, exceeds_memory_limit, to_device_fault
from motionboard.models.inference.predictor import Predictor, roll_out
from motionboard.worker.processes.gpus import list_device_nodes
from motionboard.worker.processes.ipc import receive_array, receive_message, send_message
from motionboard.worker.processes.spawn import detach_stdout, exit_with_parent
from motionboard.worker.sandbox import messages
from motionboard.worker.sandbox.confinement import confine_process

# torch compiles some CUDA operators on first use, and a confined process cannot run a compiler.
TORCH_ENVIRONMENT = {"TORCH_DISABLE_NATIVE_JIT": "1"}

type Loader = Callable[[Sequence[NamedFile], str], Predictor]
type Server = Callable[[messages.StartRequest, IO[bytes], IO[bytes]], None]


def enter_sandbox(start: messages.StartRequest, responses: IO[bytes]) -> tuple[Loader, str]:
    """Confine this process and report that. Return the loader of checkpoints, and the device."""
    has_gpu = start.device != "cpu" and bool(list_device_nodes())
    load, has_cuda = _import_runtime(start, has_gpu)
    # Otherwise the model's first full collection would traverse every imported object.
    gc.freeze()
    gc.enable()
    uses_gpu = has_cuda and has_gpu
    # CUDA reserves far more memory than it uses, so with a GPU only the watchdog limits memory.
    if not uses_gpu and sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (start.memory_bytes, start.memory_bytes))
    confinement_error = confine_process(
        [Path(path) for _, path in start.paths_by_name],
        Path(start.canary_path) if start.canary_path else None,
        gpu=uses_gpu,
        writable=list(map(Path, start.writable_paths)),
        max_file_bytes=start.disk_bytes,
    )
    exit_with_parent()
    if start.file_format == "onnx":
        gpu_status, uses_gpu = None, _start_onnx_device(start.device, uses_gpu)
    else:
        gpu_status = _start_torch_device(start)
        uses_gpu = bool(gpu_status)
    send_message(responses, messages.StartResponse(confinement_error, uses_gpu, gpu_status))
    return load, "cuda" if uses_gpu else "cpu"


def serve_requests(start: messages.StartRequest, requests: IO[bytes], responses: IO[bytes]) -> None:
    load, device = enter_sandbox(start, responses)
    person_counts = receive_message(requests, messages.LoadRequest).person_counts
    predictor = load([NamedFile(name, Path(path)) for name, path in start.paths_by_name], device)
    send_message(responses, _describe_model(predictor, person_counts))
    while True:
        request = receive_message(requests, messages.PredictRequest, messages.SteerRequest)
        observed = receive_array(requests, tuple(request.shape))
        if isinstance(request, messages.SteerRequest):
            future = predictor.steer(observed[0], request.sample, request.offsets)
        else:
            future = roll_out(predictor, observed, request.seeds, request.frame_count)
        send_message(responses, messages.InferenceResponse(), future)


def _import_runtime(start: messages.StartRequest, has_gpu: bool) -> tuple[Loader, bool]:
    """Return a function that loads files on a device, and whether its runtime was built for CUDA.

    Call it before confinement, since importing CUDA libraries runs other programs.
    """
    protocol = get_protocol(start.protocol)
    if start.file_format == "onnx":
        from motionboard.models.inference.onnx_predictor import OnnxPredictor
        from motionboard.models.inference.onnx_sessions import has_cuda, load_cuda_libraries

        if has_gpu:
            load_cuda_libraries()
        load = partial(OnnxPredictor, protocol=protocol, gpu_memory_bytes=start.gpu_memory_bytes)
        return load, has_cuda()
    os.environ.update(TORCH_ENVIRONMENT)
    from torch.backends import cuda

    from motionboard.models.inference.torch_predictor import load_predictor

    return lambda files, device: load_predictor(files[0], device, protocol), cuda.is_built()


def _start_torch_device(start: messages.StartRequest) -> tuple[str, int] | None:
    """Start CUDA before the model is loaded, so that the model is not charged for it."""
    from motionboard.models.devices import initialize_gpu, limit_gpu_memory, select_device

    device = select_device(start.device)
    if device.type == "cpu":
        return None
    limit_gpu_memory(start.gpu_memory_bytes)
    return initialize_gpu(device)


def _start_onnx_device(requested_device: str, has_gpu: bool) -> bool:
    """Start CUDA for ONNX Runtime, and return whether it works. Only `auto` tolerates a failure."""
    from motionboard.models.inference.onnx_sessions import run_self_test

    if not has_gpu and requested_device != "cuda":
        return False
    try:
        run_self_test("cuda")
    except Exception as error:
        if requested_device == "cuda":
            raise to_device_fault(error) or DeviceFault(f"ONNX Runtime failed: {error}") from error
        return False
    return True


def _describe_error(error: Exception, memory_bytes: int) -> messages.ErrorResponse:
    if isinstance(error, MotionboardError):
        response = messages.ErrorResponse(str(error), is_refusal=True)
    else:
        traceback.print_exc()
        response = messages.ErrorResponse(f"{type(error).__name__}: {error}")
        response.exceeds_gpu_memory_limit = exceeds_memory_limit(error, memory_bytes)
    if fault := to_device_fault(error):
        response.device_fault, response.is_out_of_memory = str(fault), fault.is_out_of_memory
    return response


def _describe_model(predictor: Predictor, person_counts: list[int]) -> messages.LoadResponse:
    supported_counts = [count for count in person_counts if predictor.supports_persons(count)]
    # An error on random inputs can be shown without leaking test data. This also warms up.
    outputs = [predictor.run_probe(count) for count in supported_counts]
    return messages.LoadResponse(
        architecture=predictor.architecture,
        parameter_count=predictor.parameters,
        mac_count=predictor.count_macs(min(supported_counts)) if supported_counts else None,
        device=predictor.device,
        person_counts=supported_counts,
        body_count=outputs[0].shape[1] if outputs else 0,
        direction_count=predictor.directions,
    )


def main(serve: Server = serve_requests, preload: Callable[[], None] = lambda: None) -> None:
    responses = detach_stdout()
    # Collections would only slow down the imports, after which `enter_sandbox` enables them.
    gc.disable()
    preload()
    with suppress(EOFError):
        start = receive_message(sys.stdin.buffer, messages.StartRequest)
        try:
            with suppress(EOFError):
                serve(start, sys.stdin.buffer, responses)
        except Exception as error:
            send_message(responses, _describe_error(error, start.gpu_memory_bytes))
    # Skip interpreter shutdown, which with torch takes longer than many models' inference.
    os._exit(0)


if __name__ == "__main__":
    main()
