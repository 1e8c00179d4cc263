"""Reads an inputs file, and takes its protocol from its zip comment or its array shapes."""

import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.archives import open_arrays
from motionboard.evaluator.formats.checkpoint_detection import detect_checkpoint_format
from motionboard.evaluator.formats.npy import NamedFile, is_npy
from motionboard.evaluator.protocol import Floats, Protocol
from motionboard.evaluator.registry import PROTOCOLS, get_protocol

ARGUMENT_ORDER_ADVICE = "Give the checkpoint first, and then the inputs"

_MAX_INPUT_BYTES = 16 * 10**9


@dataclass(frozen=True)
class Inputs:
    protocol: Protocol
    scenes: dict[str, Floats]
    ids: dict[str, NDArray[Any]]

    def count_persons(self, scene: str) -> int:
        return _count_persons(self.scenes[scene])


def read_inputs(file: NamedFile) -> Inputs:
    if detect_checkpoint_format(file):
        raise Refusal.from_mismatch(
            f"{file.name} is a checkpoint", expected="the inputs", fix=ARGUMENT_ORDER_ADVICE
        )
    scenes, ids = {}, {}
    with open_arrays([file], _MAX_INPUT_BYTES) as arrays:
        for array in arrays:
            key = PurePosixPath(array.name).name.removesuffix(".npy")
            if key.endswith(".ids"):
                ids[key] = array.load()
            elif not key.endswith(".future"):
                scenes[key] = array.load()
    candidates = _list_candidate_protocols(file)
    protocols = {
        _find_matching_protocol(candidates, key, observed) for key, observed in scenes.items()
    }
    if len(protocols) != 1:
        contents = "inputs of several protocols" if protocols else "no observed frames"
        raise _build_inputs_error(f"{file.name} holds {contents}")
    return Inputs(protocols.pop(), {key: a.astype(np.float32) for key, a in scenes.items()}, ids)


def _count_persons(observed: NDArray[Any]) -> int:
    return observed.shape[1] if observed.ndim == 5 else 1


def _list_candidate_protocols(file: NamedFile) -> Collection[Protocol]:
    if not is_npy(file) and zipfile.is_zipfile(file.path):
        with zipfile.ZipFile(file.path) as archive:
            if (spec := archive.comment.decode(errors="replace")) in PROTOCOLS or spec[:1] == "{":
                return [get_protocol(spec)]
    return PROTOCOLS.values()


def _find_matching_protocol(
    candidates: Collection[Protocol], key: str, observed: NDArray[Any]
) -> Protocol:
    for protocol in candidates:
        fits = observed.shape[1:] == protocol.get_input_shape(_count_persons(observed))
        if fits and observed.dtype.kind == "f" and observed.size:
            if not np.isfinite(observed).all():
                raise _build_inputs_error(f"{key} holds NaN or infinity")
            return protocol
    raise _build_inputs_error(f"{key} is {observed.dtype} of shape {observed.shape}")


def _build_inputs_error(problem: str) -> Refusal:
    return Refusal.from_mismatch(
        problem,
        expected="finite floats of shape (windows, persons, 25, 18, 3) for each scene, or "
        "the input shape of another preset. Other shapes need the "
        "protocol in the zip comment of the benchmark's inputs file, which re-saving removes",
        fix="Use the file that `motionboard inputs` writes",
    )
