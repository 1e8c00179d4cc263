"""The resource limits of model inference, and its measured cost."""

import math
from dataclasses import dataclass
from typing import NotRequired, TypedDict

NOISE_SEED = 0
"""Together with a window's index in the inputs, this seeds the noise that a model receives."""


@dataclass(frozen=True)
class Limits:
    """The limits of one sandboxed process. The defaults are those of a checkpoint."""

    memory_mb: int = 4000
    seconds_per_window: float = 2
    device_memory_mb: int | None = None
    """The limit on GPU memory. None means `memory_mb`."""
    thread_count: int = 8
    """The number of cores that code may use."""
    disk_mb: int = 2000
    """The total size of the files that code may write."""
    log_kb: int = 1000
    """The amount of printed output that is kept."""
    training_minutes: float = 720
    """The time in which code must train one seed."""
    max_loading_seconds: float = math.inf

    @property
    def loading_seconds(self) -> float:
        return min(15 * self.seconds_per_window, self.max_loading_seconds)

    @property
    def gpu_memory_mb(self) -> int:
        return self.device_memory_mb or self.memory_mb


CODE_LIMITS = Limits(memory_mb=8000, seconds_per_window=120, max_loading_seconds=120)
"""The defaults for a code package. They suffice for HumanMAC, a diffusion model, on a CPU."""


class Cost(TypedDict):
    architecture: str
    parameters: int | None
    """None for code, which could report any number."""
    multiply_accumulates: int | None
    """The count for one window with the fewest persons, or None if it cannot be determined."""
    ms_per_window: float
    device: str
    directions: NotRequired[int]
    """The number of latent directions, if the model can be steered."""


def format_cost(cost: Cost, *, brief: bool = False) -> str:
    """Return a summary such as "3.31M parameters · 0.355 GMAC · 21 ms a window on cpu"."""
    parameters, mac_count = cost["parameters"], cost["multiply_accumulates"]
    ms = float(f"{cost['ms_per_window']:.2g}")
    duration = f"{ms:g} ms" if ms < 1000 else f"{ms / 1000:g} s"
    parts = [
        *([] if parameters is None else [_format_parameter_count(parameters, brief)]),
        *([_format_mac_count(mac_count)] if mac_count else []),
        f"{duration}{'' if brief else ' a window on'} {cost['device']}",
    ]
    return " · ".join(parts)


def _format_parameter_count(count: int, brief: bool) -> str:
    number = f"{count / 1e6:.2f}M" if count >= 10**5 else f"{count:,}"
    return f"{number} {'params' if brief else 'parameters'}"


def _format_mac_count(count: int) -> str:
    return f"{count / 1e9:.3g} GMAC" if count >= 10**6 else f"{count:,} MAC"
