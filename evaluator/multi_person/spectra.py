"""The true motion's spectra, which are stored beside each scene's windows."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from motionboard.evaluator.benchmark import add_overall_mean
from motionboard.evaluator.multi_person import metrics
from motionboard.evaluator.partitions import Partitions
from motionboard.evaluator.protocol import Floats, Indices, Protocol
from motionboard.evaluator.scenes import Scene

_KEYS = {1: "whole", len(metrics.CURVE_MS): "pieces"}
"""The name of the stored array for each segment count."""


def save_spectra(
    protocol: Protocol, directory: Path, partitions: Partitions
) -> dict[str, dict[str, Any]]:
    """Write the reference spectra, and return the manifest keys of each partition."""
    manifests: dict[str, dict[str, Any]] = {}
    for suffix, partition in partitions.items():
        true_motion = {
            name: _save_scene_spectra(protocol, directory / "windows" / f"{name}.npy", suffix, rows)
            for name, rows in partition.items()
        }
        manifests[suffix] = {"true_motion": add_overall_mean(true_motion, len(partition))}
        if len(partitions) > 1:
            manifests[suffix]["groups"] = {
                name: {"scene": name, "windows": rows.tolist(), "is_part": True}
                for name, rows in partition.items()
            }
    return manifests


def _save_scene_spectra(
    protocol: Protocol, file: Path, suffix: str, rows: Indices
) -> dict[str, float]:
    windows = np.load(file, mmap_mode="r")[rows]
    # A validation future that the end of its recording cuts short is padded with NaN.
    windows = windows[np.isfinite(windows[:, 0, -1, 0, 0])]
    second = metrics.select_ultra_long_frames(windows[:, :, protocol.observed :], protocol)
    if second is None or not len(second):
        return {}
    reference = metrics.compute_reference_spectra(windows, protocol)
    arrays: dict[str, Any] = {_KEYS[count]: spectrum for count, spectrum in reference.items()}
    np.savez(get_spectra_path(file, suffix), **arrays)
    return metrics.compute_spectrum_scores(second, reference, protocol)


def get_spectra_path(windows_file: Path, suffix: str) -> Path:
    return windows_file.with_suffix(f"{suffix}.spectra.npz")


@cache
def load_spectra(scene: Scene, suffix: str) -> dict[int, Floats]:
    with np.load(get_spectra_path(scene.file, suffix)) as spectra:
        return {count: spectra[key] for count, key in _KEYS.items() if key in spectra}
