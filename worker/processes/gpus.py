"""Finds this machine's GPUs through `nvidia-smi`, which creates no CUDA context.

`cuda:N` is the Nth entry of CUDA_VISIBLE_DEVICES, or without it the Nth GPU of `nvidia-smi`.
"""

import csv
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from motionboard.models.device_faults import DeviceFault

_QUERY_COMMAND = (
    "nvidia-smi",
    "--query-gpu=index,uuid,name,memory.used,memory.total",
    "--format=csv,noheader,nounits",
)
_CUDA_INIT_PROGRAM = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
_TIMEOUT_S = 30
_DEVICE_DIRECTORY = Path("/dev")
_DRIVER_DIRECTORY = Path("/proc/driver/nvidia/gpus")


class Gpu(NamedTuple):
    cuda_id: str
    """The value of CUDA_VISIBLE_DEVICES that selects this GPU alone."""
    name: str | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None


def has_nvidia_driver() -> bool:
    return bool(shutil.which("nvidia-smi"))


def check_driver() -> None:
    """Raise `DeviceFault` if `nvidia-smi` is missing or fails."""
    if not has_nvidia_driver():
        raise DeviceFault("There is no NVIDIA driver.")
    _query_gpus()


def check_gpu_index(device: str) -> None:
    """Raise `DeviceFault` if `device` is cuda:N, with N above 0, and there is no such GPU."""
    if _parse_index(device) and not find_gpu(device):
        raise DeviceFault(
            f"There is no GPU {device}. The number of GPUs that nvidia-smi lists and "
            f"CUDA_VISIBLE_DEVICES allows is {len(list_gpus())}, and the first is cuda:0."
        )


def list_gpus() -> list[Gpu]:
    """Return the visible GPUs. The list is empty if `nvidia-smi` is missing or fails."""
    gpus_by_index = {}
    with suppress(DeviceFault):
        gpus_by_index = _query_gpus()
    if (visible_ids := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(gpus_by_index.values())
    gpus = []
    for cuda_id in map(str.strip, visible_ids.split(",")):
        matches = (
            gpu
            for index, gpu in gpus_by_index.items()
            if cuda_id == index or (cuda_id.startswith("GPU-") and gpu.cuda_id.startswith(cuda_id))
        )
        # The query does not list MIG instances.
        gpu = Gpu(cuda_id) if cuda_id.startswith("MIG-") else next(matches, None)
        if gpu is None:
            # CUDA also ignores an invalid entry and all that follow it.
            break
        gpus.append(gpu)
    return gpus


def list_gpu_devices() -> list[str]:
    return [f"cuda:{index}" for index in range(len(list_gpus()))]


def find_gpu(device: str) -> Gpu | None:
    """Return the GPU of `device`, which is auto, cuda or cuda:N, or None if it is not listed."""
    gpus, index = list_gpus(), _parse_index(device)
    return gpus[index] if index < len(gpus) else None


def get_device_type(device: str) -> str:
    """Return `device` without its index. This names it in a child, which sees one GPU only."""
    return device.partition(":")[0]


def prepare_child_gpu(device: str) -> dict[str, str]:
    """Create missing device nodes, and return the variables that limit a child to `device`."""
    if device == "cpu":
        return {}
    if gpu := find_gpu(device):
        _create_device_nodes()
        return {"CUDA_VISIBLE_DEVICES": gpu.cuda_id}
    check_gpu_index(device)
    # The child tries CUDA's default device, and reports why that fails.
    return {}


def list_device_nodes() -> list[Path]:
    """Return the nodes that CUDA opens in this child, without those of other GPUs if known."""
    # WSL has dxg in place of NVIDIA's nodes.
    nodes = [*_DEVICE_DIRECTORY.glob("nvidia*"), *_DEVICE_DIRECTORY.glob("dxg")]
    for path in _DRIVER_DIRECTORY.glob("*/information"):
        with suppress(OSError, KeyError):
            lines = (line.partition(":") for line in path.read_text().splitlines())
            fields = {name: value.strip() for name, _, value in lines}
            if fields["GPU UUID"] == os.environ["CUDA_VISIBLE_DEVICES"]:
                own_name = f"nvidia{fields['Device Minor']}"
                return [
                    node
                    for node in nodes
                    if node.name == own_name or not node.match("nvidia[0-9]*")
                ]
    return nodes


def _parse_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def _query_gpus() -> dict[str, Gpu]:
    try:
        output = subprocess.check_output(
            _QUERY_COMMAND, stdin=subprocess.DEVNULL, text=True, timeout=_TIMEOUT_S
        )
    except subprocess.CalledProcessError as error:
        raise DeviceFault(f"nvidia-smi failed: {' '.join(error.output.split())}") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DeviceFault(f"nvidia-smi failed: {error}") from None
    rows = [row for row in csv.reader(output.splitlines(), skipinitialspace=True) if len(row) == 5]
    return {
        index: Gpu(uuid, name, _parse_mebibytes(used), _parse_mebibytes(total))
        for index, uuid, name, used, total in rows
    }


def _parse_mebibytes(text: str) -> int | None:
    """Return the number of bytes, or None for a value such as `[N/A]`."""
    return int(text) * 2**20 if text.isdecimal() else None


def _create_device_nodes() -> None:
    """The first `cuInit` after boot runs a program to create nvidia-uvm, which a sandbox denies."""
    if not any((_DEVICE_DIRECTORY / name).exists() for name in ("nvidia-uvm", "dxg")):
        with suppress(subprocess.TimeoutExpired):
            command = sys.executable, "-I", "-S", "-c", _CUDA_INIT_PROGRAM
            subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S)
