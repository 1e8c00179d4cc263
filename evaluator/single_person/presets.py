"""The datasets of the single-person family: Human3.6M, AMASS and 3DPW."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from motionboard.evaluator.importing.clip_preset import ClipPreset, ImportContext
from motionboard.evaluator.single_person import protocols

if TYPE_CHECKING:
    from motionboard.evaluator.importing.clips import Clip


@dataclass(frozen=True, eq=False)
class H36mPreset(ClipPreset):
    """Human3.6M as text files of exponential maps."""

    draws_per_take: int | None
    """The number of random test windows in each take, or None for every window."""

    def read_clips(self, directory: Path, context: ImportContext) -> Iterator[Clip]:
        from motionboard.evaluator.single_person import h36m

        return h36m.read_clips(directory, context, self.draws_per_take)


class AmassPreset(ClipPreset):
    def read_clips(self, directory: Path, context: ImportContext) -> Iterator[Clip]:
        from motionboard.evaluator.single_person import amass

        return amass.read_clips(directory, context)


class ThreeDpwPreset(ClipPreset):
    def read_clips(self, directory: Path, context: ImportContext) -> Iterator[Clip]:
        from motionboard.evaluator.single_person import three_dpw

        return three_dpw.read_clips(directory, context)


_H36M_SOURCE = "the directory of S1 to S11, with exponential maps such as S5/walking_1.txt"
PRESETS = (
    H36mPreset("h36m-256", protocols.H36M_256, _H36M_SOURCE, draws_per_take=128),
    H36mPreset("h36m-8", protocols.H36M_8, _H36M_SOURCE, draws_per_take=4),
    H36mPreset("h36m-all", protocols.H36M_ALL, _H36M_SOURCE, draws_per_take=None),
    AmassPreset(
        "amass",
        protocols.AMASS,
        "the directory of the SMPL+H sets, with files such as BMLrub/rub001/NAME_poses.npz",
    ),
    ThreeDpwPreset(
        "3dpw", protocols.THREE_DPW, "the directory sequenceFiles, with files such as test/NAME.pkl"
    ),
)
