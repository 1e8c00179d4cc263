"""Device selection and precision support."""

import torch

from motionboard.models.device_faults import DeviceFault

# An estimate of the GPU memory that a process holds outside its allocator.
_CUDA_CONTEXT_BYTES = 700 * 10**6


def select_device(name: str) -> torch.device:
    """Return the device for `name`, which is auto, cpu or cuda."""
    if name != "cpu" and torch.cuda.is_available():
        # TensorFloat-32, the default for convolutions, keeps only ten bits of a float32.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True
        return torch.device("cuda")
    if name == "cuda":
        raise DeviceFault(
            f"torch {torch.__version__} finds no CUDA device. Expected a CUDA build of torch, "
            "NVIDIA driver 580 or later, and a GPU of compute capability 7.5 or more."
        )
    return torch.device("cpu")


def initialize_gpu(device: torch.device) -> tuple[str, int]:
    """Start cuBLAS and cuDNN, and return the GPU's name and the MB in use by all processes."""
    matrices = torch.ones(1, 8, 8, device=device)
    total = torch.nn.functional.conv1d(matrices @ matrices, matrices).item()
    if total != 8**3:
        raise DeviceFault(f"The GPU computed {total} in a self-test. Expected {8**3}.")
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return torch.cuda.get_device_name(device), (total_bytes - free_bytes) // 10**6


def limit_gpu_memory(limit_bytes: int) -> None:
    """Limit the memory that torch's allocator may hold on this process's GPU."""
    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(min(limit_bytes / total_bytes, 1.0))


def compute_training_memory_limit(model_limit_bytes: int) -> int:
    """Return the GPU bytes that leave `model_limit_bytes` each for inference and for steering.

    On a GPU too small for that, training gets half of the memory.
    """
    _, total_bytes = torch.cuda.mem_get_info()
    return max(total_bytes - 2 * model_limit_bytes - 3 * _CUDA_CONTEXT_BYTES, total_bytes // 2)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return "cpu"


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has hardware bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
