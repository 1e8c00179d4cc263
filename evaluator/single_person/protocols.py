"""The deterministic protocols of Human3.6M, AMASS and 3DPW, as Mao et al. (2020) evaluate them."""

from dataclasses import replace

from motionboard.evaluator.multi_person import build_multi_person_protocol
from motionboard.evaluator.protocol import Protocol
from motionboard.evaluator.single_person.family import SinglePersonFamily
from motionboard.evaluator.skeleton import NO_JOINT, FixedJoint, Joint, Skeleton

_FUTURE_FRAMES = 25
_HORIZON_FRAMES = (2, 4, 8, 10, 14, 18, 22, 25)
_HORIZONS_MS = tuple(40 * frame for frame in _HORIZON_FRAMES)

H36M_JOINTS = (2, 3, 4, 5, 7, 8, 9, 10, 12, 13, 14, 15, 17, 18, 19, 21, 22, 25, 26, 27, 29, 30)
"""The indices of the predicted joints among the 32 of Human3.6M."""


def _build_leg(side: str, first: int) -> tuple[Joint, ...]:
    sign = 1 if side == "Left" else -1
    return (
        Joint(f"{side} knee", NO_JOINT, (sign * 0.18, 0.62)),
        Joint(f"{side} ankle", first, (sign * 0.2, 0.3)),
        Joint(f"{side} toe", first + 1, (sign * 0.2, 0.1)),
        Joint(f"{side} toe tip", first + 2, (sign * 0.37, 0.1)),
    )


def _build_arm(side: str, first: int) -> tuple[Joint, ...]:
    sign = 1 if side == "Left" else -1
    return (
        Joint(f"{side} shoulder", 9, (sign * 0.22, 1.3)),
        Joint(f"{side} elbow", first, (sign * 0.42, 1.13)),
        Joint(f"{side} wrist", first + 1, (sign * 0.6, 0.95)),
        Joint(f"{side} thumb", first + 2, (sign * 0.53, 0.76)),
        Joint(f"{side} hand", first + 2, (sign * 0.76, 0.82)),
    )


_H36M_SKELETON = Skeleton(
    joints=(
        *_build_leg("Right", 0),
        *_build_leg("Left", 4),
        Joint("Spine", NO_JOINT, (0, 1.08)),
        Joint("Neck", 8, (0, 1.34)),
        Joint("Head", 9, (0, 1.51)),
        Joint("Top of the head", 10, (0, 1.68)),
        *_build_arm("Left", 12),
        *_build_arm("Right", 17),
    ),
    root=8,
    head=10,
    # Of the 32 joints, four are fixed, and six repeat the neck, the wrists or the hands.
    joint_weights=tuple({13: 3, 19: 2, 22: 2, 27: 2, 30: 2}.get(j, 1) / 32 for j in H36M_JOINTS),
    fixed_joints=(
        FixedJoint((0, 0, 0), child=8),
        FixedJoint((-0.133, 0, 0), child=0),
        FixedJoint((0.133, 0, 0), child=4),
    ),
    has_fixed_pelvis=True,
)


def _build_pair(
    name: str, parents: tuple[int, int], layout_2d: tuple[float, float]
) -> tuple[Joint, Joint]:
    horizontal, vertical = layout_2d
    return (
        Joint(f"Left {name}", parents[0], layout_2d),
        Joint(f"Right {name}", parents[1], (-horizontal, vertical)),
    )


_SMPL_SKELETON = Skeleton(
    joints=(
        Joint("Pelvis", NO_JOINT, (0, 0.86)),
        *_build_pair("hip", (0, 0), (0.16, 0.78)),
        Joint("Lower spine", 0, (0, 1.02)),
        *_build_pair("knee", (1, 2), (0.18, 0.47)),
        Joint("Middle spine", 3, (0, 1.18)),
        *_build_pair("ankle", (4, 5), (0.2, 0.17)),
        Joint("Upper spine", 6, (0, 1.34)),
        *_build_pair("toe", (7, 8), (0.37, 0.1)),
        Joint("Neck", 9, (0, 1.52)),
        *_build_pair("collar", (9, 9), (0.17, 1.42)),
        Joint("Head", 12, (0, 1.68)),
        *_build_pair("shoulder", (13, 14), (0.35, 1.38)),
        *_build_pair("elbow", (16, 17), (0.5, 1.16)),
        *_build_pair("wrist", (18, 19), (0.6, 0.92)),
    ),
    root=0,
    head=15,
    # The pelvis neither moves nor turns, which also fixes its three children.
    joint_weights=(0,) * 4 + (1 / 18,) * 18,
    has_fixed_pelvis=True,
)


def _build_protocol(
    key: str, dataset: str, skeleton: Skeleton, *, rate: int, observed: int, details: str
) -> Protocol:
    protocol = build_multi_person_protocol(
        skeleton,
        rate=rate,
        observed=observed,
        future=_FUTURE_FRAMES,
        step=_FUTURE_FRAMES,
        horizons_ms=_HORIZONS_MS,
        horizon_frames=_HORIZON_FRAMES,
        family=SinglePersonFamily(),
    )
    return replace(
        protocol,
        key=key,
        dataset=dataset,
        summary=f"From {observed} observed frames of one person, predict the next "
        f"{_FUTURE_FRAMES}: {rate} frames a second, {protocol.joints} joints, in metres with z up. "
        f"The pelvis neither moves nor turns. {details}",
    )


def _build_h36m_protocol(key: str, observed: int, windows: str) -> Protocol:
    details = (
        f"The published windows are {windows} of subject 5. As in the papers, MPJPE is a mean over "
        "the dataset's 32 joints, of which four are fixed and six repeat a predicted one."
    )
    return replace(
        _build_protocol(
            key, "Human3.6M", _H36M_SKELETON, rate=25, observed=observed, details=details
        ),
        caveat="The test split is one subject, so intervals describe other recordings of that "
        "person, and not other people.",
        advice_by_joint_count={32: f"These are all 32 joints: keep {list(H36M_JOINTS)}"},
    )


def _build_smpl_protocol(key: str, dataset: str) -> Protocol:
    details = (
        "MPJPE is a mean over joints 4 to 21, since the first four are fixed. Horizons have the "
        "papers' labels, which assume 25 frames a second: 1000 ms is frame 25."
    )
    advice = "These are joints 4 to 21: put the first four of the last observed pose in front"
    return replace(
        _build_protocol(key, dataset, _SMPL_SKELETON, rate=30, observed=50, details=details),
        advice_by_joint_count={18: advice},
    )


H36M_256 = _build_h36m_protocol("h36m-256", 50, "256 random ones for each action")
H36M_8 = _build_h36m_protocol("h36m-8", 50, "8 random ones for each action")
H36M_ALL = _build_h36m_protocol("h36m-all", 10, "all that fit in the recordings")
AMASS = _build_smpl_protocol("amass", "AMASS")
THREE_DPW = _build_smpl_protocol("3dpw", "3DPW")
