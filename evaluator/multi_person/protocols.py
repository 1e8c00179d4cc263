"""The protocols of SoMoF (Adeli et al., 2021) and CMU-Mocap (UMPM) (Peng et al., 2023)."""

from dataclasses import replace

from motionboard.evaluator.multi_person import build_multi_person_protocol
from motionboard.evaluator.skeleton import NO_JOINT, Joint, Skeleton

# There is no pelvis or spine, so the hips are joined to the neck.
_SOMOF_SKELETON = Skeleton(
    joints=(
        Joint("Left hip", 6, (0.15, 0.85)),
        Joint("Right hip", 6, (-0.15, 0.85)),
        Joint("Left knee", 0, (0.18, 0.47)),
        Joint("Right knee", 1, (-0.18, 0.47)),
        Joint("Left ankle", 2, (0.2, 0.1)),
        Joint("Right ankle", 3, (-0.2, 0.1)),
        Joint("Neck", NO_JOINT, (0, 1.55)),
        Joint("Left shoulder", 6, (0.25, 1.45)),
        Joint("Right shoulder", 6, (-0.25, 1.45)),
        Joint("Left elbow", 7, (0.4, 1.19)),
        Joint("Right elbow", 8, (-0.4, 1.19)),
        Joint("Left wrist", 9, (0.5, 0.94)),
        Joint("Right wrist", 10, (-0.5, 0.94)),
    ),
    root=6,
    feet=(4, 5),
    trunk=(0, 1, 6),
)
_CMU_SKELETON = Skeleton(
    joints=(
        Joint("Pelvis", NO_JOINT, (0, 0.92)),
        Joint("Left hip", 0, (0.15, 0.82)),
        Joint("Left knee", 1, (0.18, 0.46)),
        Joint("Left ankle", 2, (0.2, 0.1)),
        Joint("Right hip", 0, (-0.15, 0.82)),
        Joint("Right knee", 4, (-0.18, 0.46)),
        Joint("Right ankle", 5, (-0.2, 0.1)),
        Joint("Neck", 0, (0, 1.46)),
        Joint("Head", 7, (0, 1.66)),
        Joint("Left shoulder", 7, (0.22, 1.4)),
        Joint("Left elbow", 9, (0.38, 1.17)),
        Joint("Left wrist", 10, (0.48, 0.92)),
        Joint("Right shoulder", 7, (-0.22, 1.4)),
        Joint("Right elbow", 12, (-0.38, 1.17)),
        Joint("Right wrist", 13, (-0.48, 0.92)),
    ),
    root=0,
    head=8,
    feet=(3, 6),
    trunk=(0, 7, 8),
)

SOMOF = replace(
    build_multi_person_protocol(
        _SOMOF_SKELETON,
        rate=15,
        observed=16,
        future=14,
        step=14,
        horizons_ms=(100, 240, 500, 640, 900),
        horizon_frames=(2, 4, 8, 10, 14),
        metric_names=("vim", "mpjpe", "mpjpe_running"),
    ),
    key="somof",
    dataset="SoMoF",
    person_counts=(2,),
    summary="From 16 observed frames of two people, predict the next 14: 15 frames a second, 13 "
    "joints, in metres with z up. Errors are averaged over persons and windows. Horizons have the "
    "challenge's labels, and are the future frames 2, 4, 8, 10 and 14.",
    upload_note="The challenge's files have y up. These inputs, and predictions, have z up.",
)
SOMOF_RC = replace(
    SOMOF,
    key="somof-rc",
    dataset="SoMoF-RC",
    summary=f"{SOMOF.summary} Each window's mean velocity has been subtracted.",
    caveat="Unless the benchmark is sealed, the subtracted velocity includes the future, so the "
    "centroid of the last future frame equals that of the first observed one. Scores are then not "
    "comparable with SoMoF's.",
)
CMU_UMPM = replace(
    build_multi_person_protocol(
        _CMU_SKELETON,
        rate=25,
        observed=50,
        future=25,
        step=25,
        horizons_ms=(200, 400, 600, 800, 1000),
        metric_names=("jpe", "ape", "fde"),
    ),
    key="cmu-umpm",
    dataset="CMU-Mocap (UMPM)",
    person_counts=(2, 3, 6, 10),
    viewer_window_count=300,
)
