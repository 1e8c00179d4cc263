"""Generated multi-person motion: demo data that needs no download."""

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.synthetic.behaviour import SCENES, simulate_scene
from motionboard.evaluator.synthetic.body import animate_track

__all__ = ["generate_recording"]


def generate_recording(scene: str, persons: int, frames: int, seed: int) -> NDArray[np.float64]:
    """Return motion of shape (persons, frames, 20, 3), the same for the same arguments.

    Positions are metres at 75 fps, right-handed, with z up and the floor at z = 0. Joints:
    0 head, 1 neck, 2-5 right clavicle, shoulder, elbow, wrist, 6-9 the same on the left,
    10-13 spine from top to pelvis, 14-16 right hip, knee, heel, 17-19 the same on the left.
    """
    if scene not in SCENES:
        raise ValueError(f"unknown scene {scene!r}; choose one of {', '.join(SCENES)}")
    if persons < 1 or frames < 1:
        raise ValueError(f"persons is {persons} and frames is {frames}; both must be at least 1")
    rng = np.random.default_rng([seed, *scene.encode()])
    # The filters and the gait have transients at both ends, which are generated and then cropped.
    padding = 100
    tracks = simulate_scene(SCENES[scene], persons, frames + 2 * padding, rng)
    return np.stack([animate_track(track, rng)[padding:-padding] for track in tracks])
