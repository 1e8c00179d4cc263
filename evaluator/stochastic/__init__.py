"""The stochastic protocol of DLow (Yuan and Kitani, 2020), with BeLFusion's APDE and CMD."""

from dataclasses import replace

from motionboard.evaluator.limbs import LIMB_METRICS
from motionboard.evaluator.plausibility import PLAUSIBILITY_METRICS
from motionboard.evaluator.protocol import Column, Protocol, Term
from motionboard.evaluator.skeleton import Skeleton
from motionboard.evaluator.stochastic.family import StochasticFamily
from motionboard.evaluator.stochastic.metrics import CMD, WINDOW_METRICS

SAMPLES = 50
NEIGHBOUR_DISTANCE = 0.5
MULTIMODAL = "multimodal"
_BASELINES = "tandem", "sld", "stars", "gsps", "dlow", "divsamp", "belfusion", "humanmac"


def build_stochastic_protocol(
    key: str, dataset: str, skeleton: Skeleton, *, rate: float, observed: int, future: int
) -> Protocol:
    # Foot sliding needs the root's translation, and collisions need several persons.
    skeleton = replace(skeleton, feet=(), trunk=())
    future_ms = (round(future * 1000 / rate),)
    limbs = LIMB_METRICS.build_metrics(skeleton, future_ms)
    plausibility = limbs + PLAUSIBILITY_METRICS.build_metrics(skeleton, future_ms)
    # Limb stretch replaces bone stretch in tables. The analysis keeps it, as stored results do.
    shown = [metric for metric in plausibility if not (limbs and metric.name == "bone_stretch")]
    root = skeleton.root_title
    metrics = (*WINDOW_METRICS.build_metrics(skeleton), CMD)
    columns = {metric.name: Column(metric) for metric in metrics}
    return Protocol(
        family=StochasticFamily(),
        key=key,
        dataset=dataset,
        version=max(WINDOW_METRICS.version, LIMB_METRICS.version),
        summary=f"From {observed} observed frames of one person, predict {SAMPLES} possible "
        f"futures of {future} frames: {rate:g} frames a second, {len(skeleton.joints) - 1} joints "
        f"about the {root}, in metres, z up. A pose distance is the length of the difference in "
        "all coordinates. Scores are over all windows, for each action, and under Multimodal "
        "without the windows whose last pose is like no other's, as SLD, STARS and GSPS publish "
        "them.",
        caveat="APD alone is no merit: noise has the most of it, so the best is the one nearest "
        "the true motion's. Simple rules can win APD, APDE or CMD; read them beside ADE.",
        scene_notes={
            MULTIMODAL: "Multimodal is every window but the singletons, whose last observed pose "
            "is like no other's. SLD, STARS and GSPS publish this variant."
        },
        upload_note="One sample counts as a deterministic method. Coordinates may be flattened, "
        f"the {root} included and the observed frames left in front.",
        trade_off=(columns["apd"], columns["ade"]),
        metrics=metrics,
        plausibility=plausibility,
        terms=(
            Term("scores", "Scores", tuple(columns.values()), columns["ade"]),
            Term(
                "plausibility",
                "Plausibility",
                tuple(column for metric in shown for column in metric.list_columns()),
                columns["ade"],
            ),
        ),
        skeleton=skeleton,
        frame_ms=1000 / rate,
        observed=observed,
        future=future,
        step=future,
        samples=SAMPLES,
        viewer_window_count=60,
        reference_methods=("zero-velocity", "constant-velocity", *_BASELINES),
    )
