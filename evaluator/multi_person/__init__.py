"""The multi-person protocol of MI-Motion (Peng et al., 2023)."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from motionboard.evaluator.errors import format_alternatives
from motionboard.evaluator.multi_person.family import MultiPersonFamily
from motionboard.evaluator.multi_person.metrics import (
    POSE_METRICS,
    RUNNING_METRICS,
    SPECTRUM_METRICS,
    ULTRA_LONG_METRICS,
    build_named_metrics,
    build_spectrum_metrics,
)
from motionboard.evaluator.plausibility import PLAUSIBILITY_METRICS
from motionboard.evaluator.protocol import Column, Metric, Protocol, Term
from motionboard.evaluator.skeleton import Joint, Skeleton

OBSERVED_FRAMES = 25
FRAMES_PER_SECOND = 25
FUTURE_FRAMES = 2 * FRAMES_PER_SECOND
JOINTS = 18
COORDINATES = JOINTS * 3
HEAD = 0
PELVIS = 11
SKELETON = Skeleton(
    joints=(
        Joint("Head", -1, (0, 1.66)),
        Joint("Neck", 0, (0, 1.49)),
        Joint("Right shoulder", 1, (-0.22, 1.43)),
        Joint("Right elbow", 2, (-0.38, 1.19)),
        Joint("Right wrist", 3, (-0.48, 0.94)),
        Joint("Left shoulder", 1, (0.22, 1.43)),
        Joint("Left elbow", 5, (0.38, 1.19)),
        Joint("Left wrist", 6, (0.48, 0.94)),
        Joint("Upper spine", 1, (0, 1.33)),
        Joint("Middle spine", 8, (0, 1.18)),
        Joint("Lower spine", 9, (0, 1.03)),
        Joint("Pelvis", 10, (0, 0.88)),
        Joint("Right hip", 11, (-0.15, 0.79)),
        Joint("Right knee", 12, (-0.18, 0.44)),
        Joint("Right heel", 13, (-0.2, 0.1)),
        Joint("Left hip", 11, (0.15, 0.79)),
        Joint("Left knee", 15, (0.18, 0.44)),
        Joint("Left heel", 16, (0.2, 0.1)),
    ),
    root=PELVIS,
    head=HEAD,
    feet=(14, 17),
    trunk=(HEAD, 1, 8, 9, 10, PELVIS),
)

HORIZONS_MS = (80, 160, 320, 400, 560, 720, 1000)
_SHORT_TERM_MS = 500
_MAX_TABLE_COLUMNS = 16
_SINGLE_PERSON_VIEWER_WINDOWS = 480
_RUNNING_NOTE = (
    "These errors are averaged over every frame up to the horizon, as some papers report them. "
    "They are lower than the errors at that frame, and not comparable with them."
)
_MULTI_PERSON_BASELINES = "hri", "mrt", "tbiformer", "socialtgcn"
_SINGLE_PERSON_BASELINES = "hisrep", "simlpe", "learntrajdep"
_SPECTRA_SUMMARY = " Frames from 1 s to 2 s are scored by the last pose and the power spectrum."
_ULTRA_LONG_NOTE = (
    "The spectra measure how lifelike the motion is, not whether it is the right one: any real "
    "recording scores well. No column here is part of the overall rank."
)


def build_multi_person_protocol(
    skeleton: Skeleton,
    *,
    rate: float,
    observed: int,
    future: int,
    step: int,
    horizons_ms: tuple[int, ...],
    horizon_frames: Sequence[int] | None = None,
    metric_names: Sequence[str] = (),
    family: MultiPersonFamily | None = None,
) -> Protocol:
    """Build a deterministic protocol of `family`, by default the multi-person one.

    The first of `metric_names` ranks. Without any, the metrics are the family's default ones, or
    those of MI-Motion that `skeleton` and the window lengths allow. If `horizons_ms` are only
    labels, `horizon_frames` has the future frame of each, counted from 1.
    """
    family = family or MultiPersonFamily()
    metric_names = metric_names or family.default_metric_names
    head_note = ", which the released scripts print as RFDE" if skeleton is SKELETON else ""
    poses = POSE_METRICS.build_metrics(skeleton, horizons_ms, head_note=head_note)
    spectra = build_spectrum_metrics(skeleton, rate, future)
    if metric_names:
        poses, spectra = build_named_metrics(metric_names, skeleton, horizons_ms), ()
    ends_ms = sorted({round(1000 * frames / rate) for frames in (step, future)})
    plausibility = PLAUSIBILITY_METRICS.build_metrics(skeleton, tuple(ends_ms))
    ranking = Column(poses[0]) if horizons_ms[1:] else poses[0].list_columns()[0]
    terms = (_build_named_terms if metric_names else _build_pose_terms)(poses, ranking)
    ultra_long = (*ULTRA_LONG_METRICS.build_metrics(skeleton), *spectra) if spectra else ()
    if columns := _list_columns(ultra_long):
        terms.append(Term("ultra-long", "Ultra-long term", columns, columns[0], _ULTRA_LONG_NOTE))
    terms.append(Term("plausibility", "Plausibility", _list_columns(plausibility), ranking))
    step_note = f"{step} frames give the pose errors of the overall rank. "
    has_persons = family.has_persons_axis
    scenes_note = "With only some scenes, an entry is ranked in those and not overall."
    actions_note = "The array may also be split into one for each scene, under its name."
    return Protocol(
        family=family,
        key="multi-person",
        dataset="MI-Motion",
        version=max(POSE_METRICS.version, ULTRA_LONG_METRICS.version, SPECTRUM_METRICS.version),
        summary=f"From {observed} observed frames of {'each' if has_persons else 'one'} person, "
        "predict the next "
        f"{format_alternatives(sorted({step, future}))}: {rate:g} frames a second, "
        f"{len(skeleton.joints)} joints, in metres with z up. Pose errors are distances at single "
        f"frames, averaged over {'persons and ' * has_persons}windows."
        + (_SPECTRA_SUMMARY if spectra else ""),
        upload_note=(step_note if step < future else "")
        + (scenes_note if has_persons else actions_note),
        metrics=poses + ultra_long,
        plausibility=plausibility,
        terms=tuple(terms),
        skeleton=skeleton,
        frame_ms=1000 / rate,
        observed=observed,
        future=future,
        step=step,
        reference_methods=(
            "zero-velocity",
            "constant-velocity",
            "tandem",
            *(_MULTI_PERSON_BASELINES if has_persons else _SINGLE_PERSON_BASELINES),
        ),
        viewer_window_count=None if has_persons else _SINGLE_PERSON_VIEWER_WINDOWS,
        chosen_metric_names=tuple(metric_names),
        frame_by_horizon=dict(zip(horizons_ms, horizon_frames or (), strict=bool(horizon_frames))),
    )


def _build_named_terms(metrics: tuple[Metric, ...], ranking: Column) -> list[Term]:
    """Return the terms, the ranking metric's first. Running means get a table of their own."""
    running = tuple(metric for metric in metrics if metric.name in RUNNING_METRICS.entries)
    others = tuple(metric for metric in metrics if metric not in running)
    terms = []
    if len(columns := _list_columns(others)) > _MAX_TABLE_COLUMNS:
        terms = _build_pose_terms(others, ranking)
    elif columns:
        terms = [Term("errors", "Pose errors", columns, ranking)]
    if running:
        term = Term("running", "Running means", _list_columns(running), ranking, _RUNNING_NOTE)
        terms.insert(0 if ranking.metric in running else len(terms), term)
    return terms


def _build_pose_terms(metrics: tuple[Metric, ...], ranking: Column) -> list[Term]:
    columns = _list_columns(metrics)
    short = tuple(column for column in columns if (column.horizon_ms or 0) <= _SHORT_TERM_MS)
    long = tuple(column for column in columns if column not in short)
    if min(len(short), len(long)) < 2 * len(metrics):
        return [Term("errors", "Pose errors", columns, ranking)]
    return [Term("short", "Short term", short, ranking), Term("long", "Long term", long, ranking)]


def _list_columns(metrics: Iterable[Metric]) -> tuple[Column, ...]:
    return tuple(column for metric in metrics for column in metric.list_columns())


MULTI_PERSON = replace(
    build_multi_person_protocol(
        SKELETON,
        rate=FRAMES_PER_SECOND,
        observed=OBSERVED_FRAMES,
        future=FUTURE_FRAMES,
        step=FRAMES_PER_SECOND,
        horizons_ms=HORIZONS_MS,
    ),
    summary="From one observed second of several people, predict the next one or two: 25 frames a "
    "second, 18 joints, in metres with z up. Pose errors are distances at single frames of the "
    "first second, averaged over persons and windows." + _SPECTRA_SUMMARY,
    stored_per_frame=3,
    person_counts=(3, 6),
    advice_by_joint_count={20: "These are the 20 raw joints: drop the clavicles, joints 2 and 6"},
    upload_note="25 frames give every score but the ultra-long-term ones. With only some scenes, "
    "an entry is ranked in those and not overall.",
)
