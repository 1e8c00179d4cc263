"""Smooth functions of time, with frames along the first axis."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FPS = 75

Floats = NDArray[np.float64]


def ease_in_out(progress: Floats) -> Floats:
    """Return the smoothstep function of `progress`, clipped to the range 0 to 1."""
    clipped = np.clip(progress, 0.0, 1.0)
    return clipped * clipped * (3 - 2 * clipped)


def smooth_signal(signal: NDArray[Any], seconds: float) -> NDArray[Any]:
    """Filter a real or complex `signal` with a centred Hann window of `seconds`."""
    radius = round(seconds * FPS / 2)
    window = np.hanning(2 * radius + 1)
    padded = np.concatenate([signal[:1].repeat(radius), signal, signal[-1:].repeat(radius)])
    return np.convolve(padded, window / window.sum(), "valid")


def generate_noise(
    rng: np.random.Generator, frames: int, channels: int, corner_hz: float
) -> Floats:
    """Return unit-variance noise, (frames, channels), low-passed at `corner_hz`, cut at 6 Hz."""
    length = 256 * (frames // 256 + 2)  # The padding hides the FFT's periodicity.
    frequencies = np.arange(6 * length // FPS) * FPS / length
    gain = (frequencies > 0) / (1 + (frequencies / corner_hz) ** 2)
    real, imaginary = (
        rng.standard_normal((2, channels, len(frequencies))) * gain / np.linalg.norm(gain)
    )
    return np.fft.irfft((real + 1j * imaginary) * length / 2, length).T[:frames]
