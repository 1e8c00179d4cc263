"""The datasets of the multi-person family."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from motionboard.evaluator.family import DatasetPreset, ImportOptions
from motionboard.evaluator.importing.clip_preset import ClipPreset, ImportContext
from motionboard.evaluator.multi_person import MULTI_PERSON, protocols

if TYPE_CHECKING:
    from motionboard.evaluator.benchmark import Benchmark
    from motionboard.evaluator.importing.clips import Clip


@dataclass(frozen=True, eq=False)
class MiMotionPreset(DatasetPreset):
    """A split of recordings in MI-Motion's file layout, which fixes the protocol."""

    test_numbers: dict[str, tuple[int, ...]]
    """The test recordings by scene code. In any other scene, every recording is one."""
    person_counts: dict[str, int]

    def __post_init__(self) -> None:
        if self.protocol is not MULTI_PERSON:
            raise ValueError(f"The protocol is {self.protocol.name}; expected {MULTI_PERSON.name}.")

    def import_dataset(
        self, path: Path, home: Path, name: str, **options: Unpack[ImportOptions]
    ) -> Benchmark:
        from motionboard.evaluator.multi_person.mi_motion import import_mi_motion

        return import_mi_motion(path, home, name, preset=self, **options)


@dataclass(frozen=True, eq=False)
class SomofPreset(ClipPreset):
    removes_drift: bool
    """Whether each window's mean velocity is subtracted."""

    def read_clips(self, directory: Path, context: ImportContext) -> Iterator[Clip]:
        from motionboard.evaluator.multi_person import somof

        return somof.read_clips(directory, context, removes_drift=self.removes_drift)


class CmuUmpmPreset(ClipPreset):
    def read_clips(self, directory: Path, context: ImportContext) -> Iterator[Clip]:
        from motionboard.evaluator.multi_person import cmu_umpm

        return cmu_umpm.read_clips(directory, context)


MI_MOTION = MiMotionPreset(
    "mi-motion",
    MULTI_PERSON,
    "the directory that contains S0 to S4",
    test_numbers={
        "S0": (27, 28, 45, 48, 49),
        "S1": (3, 18, 31, 42, 43),
        "S2": (1, 4, 12, 27, 48),
        "S3": (6, 7, 23, 25, 29),
    },
    person_counts={"S0": 3, "S1": 3, "S2": 3, "S3": 3, "S4": 6},
)
_SOMOF_SOURCE = "the directory of the challenge's 3dpw_*.json files, with test_in.json for answers"
PRESETS = (
    MI_MOTION,
    SomofPreset("somof", protocols.SOMOF, _SOMOF_SOURCE, removes_drift=False),
    SomofPreset("somof-rc", protocols.SOMOF_RC, _SOMOF_SOURCE, removes_drift=True),
    CmuUmpmPreset(
        "cmu-umpm",
        protocols.CMU_UMPM,
        "the directory of TBIFormer's files, such as test_3_75_mocap_umpm.npy",
    ),
)
