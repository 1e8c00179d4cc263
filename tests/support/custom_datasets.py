"""Generated recordings for the example in docs/custom.md, and for a stochastic set beside it."""

import re
from functools import cache
from pathlib import Path

import numpy as np

from motionboard.evaluator.synthetic import generate_recording

CUSTOM_DOCS_TEXT = (Path(__file__).parents[2] / "docs" / "custom.md").read_text()
MULTI_PERSON_TOML = re.search(r"(?s)```toml\n(.*?)```", CUSTOM_DOCS_TEXT)[1]
SCENES = ("hall", "yard")
# The example's joints among the generator's.
JOINTS = [13, 17, 18, 19, 14, 15, 16, 1, 0, 7, 8, 9, 3, 4, 5]


def edit_toml(text, **values):
    """Return `text` with new `values` for its keys. A value of None removes the key."""
    for key, value in values.items():
        line = "" if value is None else f"{key} = {value}\n"
        text, count = re.subn(rf"(?ms)^{key} = (\[\n.*?^\]|[^\n]*)\n", lambda _, s=line: s, text)
        assert count == 1, key
    return text


STOCHASTIC_TOML = edit_toml(
    MULTI_PERSON_TOML, protocol='"stochastic"', root='"neck"', future=20, horizons_ms=None
)


@cache
def build_duet_recording(scene, number):
    """(2 persons, 165 frames, 15 joints, 3) in metres with z up: two sealed windows of a duet."""
    seed = 10 * SCENES.index(scene) + number
    return generate_recording("park", 2, 5 * 165, seed)[:, ::5, JOINTS]


def convert_to_mm_y_up(motion):
    return 1000 * motion[..., [0, 2, 1]] * (1, 1, -1)


def write_dataset(directory, toml=MULTI_PERSON_TOML, transform=convert_to_mm_y_up):
    for scene in SCENES:
        (directory / scene).mkdir(parents=True, exist_ok=True)
        for number in range(1, 10):
            motion = build_duet_recording(scene, number)[0 if "stochastic" in toml else slice(None)]
            np.save(directory / scene / f"take_{number}.npy", transform(motion))
    (directory / "duets.toml").write_text(toml, encoding="utf-8")
    return directory
