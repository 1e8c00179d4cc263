"""The datasets of the stochastic family: Human3.6M and HumanEva-I."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from motionboard.evaluator.family import DatasetPreset, ImportOptions
from motionboard.evaluator.skeleton import Joint, Skeleton
from motionboard.evaluator.stochastic import build_stochastic_protocol

if TYPE_CHECKING:
    from motionboard.evaluator.benchmark import Benchmark


@dataclass(frozen=True, eq=False)
class VideoPose3dPreset(DatasetPreset):
    """A dataset in VideoPose3D's archive format, split by subject."""

    file: str
    raw_joints: int
    kept_joints: tuple[int, ...]
    training_subjects: tuple[str, ...]
    test_subjects: dict[str, int]
    """Maps each test subject to its number of test windows in the official dataset."""
    excluded_recordings: tuple[str, ...] = ()
    published_speeds_mm: dict[str, float] = field(default_factory=dict)
    """The joint displacement per frame of each action, as published CMD values assume it."""

    def import_dataset(
        self, path: Path, home: Path, name: str, **options: Unpack[ImportOptions]
    ) -> Benchmark:
        from motionboard.evaluator.stochastic.importer import import_videopose3d

        return import_videopose3d(self, path, home, name, **options)


def _build_leg(side: str, first: int) -> tuple[Joint, ...]:
    sign = 1 if side == "Left" else -1
    return (
        Joint(f"{side} hip", 0, (sign * 0.15, 0.82)),
        Joint(f"{side} knee", first, (sign * 0.18, 0.46)),
        Joint(f"{side} ankle", first + 1, (sign * 0.2, 0.1)),
    )


def _build_arm(side: str, first: int, thorax: int) -> tuple[Joint, ...]:
    sign = 1 if side == "Left" else -1
    return (
        Joint(f"{side} shoulder", thorax, (sign * 0.22, 1.33)),
        Joint(f"{side} elbow", first, (sign * 0.38, 1.12)),
        Joint(f"{side} wrist", first + 1, (sign * 0.48, 0.88)),
    )


_PELVIS = Joint("Pelvis", -1, (0, 0.9))
H36M = build_stochastic_protocol(
    "h36m",
    "Human3.6M",
    Skeleton(
        joints=(
            _PELVIS,
            *_build_leg("Right", 1),
            *_build_leg("Left", 4),
            Joint("Spine", 0, (0, 1.13)),
            Joint("Neck", 7, (0, 1.37)),
            Joint("Nose", 8, (0, 1.53)),
            Joint("Head", 9, (0, 1.69)),
            *_build_arm("Left", 11, thorax=8),
            *_build_arm("Right", 14, thorax=8),
        ),
        root=0,
        head=10,
    ),
    rate=50,
    observed=25,
    future=100,
)
HUMANEVA = build_stochastic_protocol(
    "humaneva",
    "HumanEva-I",
    Skeleton(
        joints=(
            _PELVIS,
            Joint("Thorax", 0, (0, 1.37)),
            *_build_arm("Left", 2, thorax=1),
            *_build_arm("Right", 5, thorax=1),
            *_build_leg("Left", 8),
            *_build_leg("Right", 11),
            Joint("Head", 1, (0, 1.62)),
        ),
        root=0,
        head=14,
    ),
    rate=60,
    observed=15,
    future=60,
)
PRESETS = (
    VideoPose3dPreset(
        "h36m",
        H36M,
        "VideoPose3D's data_3d_h36m.npz",
        file="data_3d_h36m.npz",
        raw_joints=32,
        kept_joints=(0, 1, 2, 3, 6, 7, 8, 12, 13, 14, 15, 17, 18, 19, 25, 26, 27),
        training_subjects=("S1", "S5", "S6", "S7", "S8"),
        test_subjects={"S9": 3041, "S11": 2127},
        published_speeds_mm={
            "Directions": 4.5333,
            "Discussion": 5.0718,
            "Eating": 3.9681,
            "Greeting": 5.9260,
            "Phoning": 3.5907,
            "Photo": 4.3476,
            "Posing": 4.1949,
            "Purchases": 5.6251,
            "Sitting": 2.4796,
            "SittingDown": 3.5406,
            "Smoking": 3.6022,
            "Waiting": 4.2226,
            "WalkDog": 7.0660,
            "WalkTogether": 6.7542,
            "Walking": 7.5376,
        },
    ),
    VideoPose3dPreset(
        "humaneva",
        HUMANEVA,
        "VideoPose3D's data_3d_humaneva15.npz",
        file="data_3d_humaneva15.npz",
        raw_joints=15,
        kept_joints=tuple(range(15)),
        training_subjects=("Train/S1", "Train/S2", "Train/S3"),
        test_subjects={"Validate/S1": 64, "Validate/S2": 71, "Validate/S3": 53},
        # Their heads are misplaced, and every published result leaves them out.
        excluded_recordings=(
            "Train/S3/Walking 1 chunk0",
            "Train/S3/Walking 1 chunk2",
            "Validate/S3/Walking 1 chunk4",
        ),
    ),
)
