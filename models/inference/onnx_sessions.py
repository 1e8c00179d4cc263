"""The only importer of onnxruntime, whose telemetry must be disabled before the import."""

import os

import numpy as np
import onnx
import onnx.parser

from motionboard.evaluator.cpu_limits import get_cpu_count
from motionboard.evaluator.inference_cost import Limits
from motionboard.models.device_faults import DeviceFault

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

_CUDA = "CUDAExecutionProvider"
# Read on import, since the sandbox later denies access to the cgroup files.
_THREAD_COUNT = get_cpu_count()
DEFAULT_GPU_MEMORY_BYTES = Limits.memory_mb * 10**6
_SELF_TEST_GRAPH = """
<ir_version: 10, opset_import: ["": 20]>
self_test (float[1, 8, 8] matrices) => (float[1, 1, 1] total) {
    product = MatMul(matrices, matrices)
    total = Conv(product, matrices)
}
"""


def open_session(
    model: onnx.ModelProto,
    device: str,
    gpu_memory_bytes: int = DEFAULT_GPU_MEMORY_BYTES,
    *,
    optimised: bool = True,
) -> onnxruntime.InferenceSession:
    """Open `model` on `device`, cpu or cuda. Raise `DeviceFault` if CUDA is unusable."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # The default is one thread per core of the host, even in a small container.
    options.intra_op_num_threads = _THREAD_COUNT
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers: list[object] = ["CPUExecutionProvider"]
    if device == "cuda":
        if not has_cuda():
            raise DeviceFault(
                f"ONNX Runtime {onnxruntime.__version__} has no CUDA provider. Expected "
                "onnxruntime-gpu: uninstall both it and onnxruntime, then install "
                "`motionboard[models]` again."
            )
        # A memory pattern is one more block, beside those of the first run.
        options.enable_mem_pattern = False
        cuda_options = {
            "use_tf32": 0,
            "gpu_mem_limit": gpu_memory_bytes,
            # The defaults allocate far more than the graph needs, which counts against the limit.
            "arena_extend_strategy": "kSameAsRequested",
            "cudnn_conv_algo_search": "HEURISTIC",
            "cudnn_conv_use_max_workspace": 0,
        }
        providers.insert(0, (_CUDA, cuda_options))
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers, enable_fallback=False
    )
    # If the provider's libraries do not load, ONNX Runtime only logs that and uses the CPU.
    if device == "cuda" and get_session_device(session) != "cuda":
        raise DeviceFault(
            f"ONNX Runtime {onnxruntime.__version__} could not load its CUDA provider. Expected "
            "NVIDIA driver 580 or later, and the CUDA 13 libraries of `motionboard[models]`."
        )
    return session


def load_cuda_libraries() -> None:
    """Load the CUDA libraries that pip installed, which are not on the linker's search path."""
    onnxruntime.preload_dlls()


def run_self_test(device: str) -> None:
    """Run a matrix product and a convolution, which start cuBLAS and cuDNN on a GPU."""
    session = open_session(onnx.parser.parse_model(_SELF_TEST_GRAPH), device)
    [total] = session.run(None, {"matrices": np.ones((1, 8, 8), np.float32)})
    if total.item() != 8**3:
        raise DeviceFault(f"ONNX Runtime computed {total.item()} in a self-test. Expected {8**3}.")


def has_cuda() -> bool:
    return _CUDA in onnxruntime.get_available_providers()


def get_session_device(session: onnxruntime.InferenceSession) -> str:
    return "cuda" if _CUDA in session.get_providers() else "cpu"
