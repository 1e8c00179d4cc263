"""Finds a test recording whose motion is also in another recording, even turned or mirrored."""

from collections import Counter

import numpy as np

from motionboard.evaluator.benchmark import Origin
from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.geometry import centre_poses
from motionboard.evaluator.importing.notes import Note
from motionboard.evaluator.protocol import Floats, Indices, Protocol

_MIN_SHARED_FRAMES = 3


class DuplicateFinder:
    """Compares each recording with the test recordings before it, so add those first."""

    def __init__(self, protocol: Protocol) -> None:
        self.duplicates: list[str] = []
        """A description of each recording that repeats a test recording."""
        self._has_training_duplicate = False
        self._future_frames = protocol.future
        self._test_names: dict[int, str] = {}

    def add_recording(
        self, name: str, motion: Floats, *, is_test: bool, compare: bool = True
    ) -> None:
        """Compare `motion`, finite and of shape (persons, frames, joints, 3) in metres, z up.

        Without `compare`, a test recording is only remembered. Its parts may share one `name`.
        """
        # The sum ignores the order of persons.
        hashes = set(hash_poses(motion).sum(axis=0).tolist())
        counts = Counter(self._test_names[key] for key in self._test_names.keys() & hashes)
        if is_test:
            del counts[name]
        # A few shared frames are not a duplicate, since many recordings begin in the same pose.
        threshold = max(_MIN_SHARED_FRAMES, min(self._future_frames, len(hashes) / 2))
        for test_name, count in counts.most_common(1):
            if compare and count >= threshold:
                self.duplicates.append(
                    f"{name} shares {count} frames with the test recording {test_name}"
                )
                self._has_training_duplicate |= not is_test
        if is_test:
            self._test_names |= dict.fromkeys(hashes, name)

    def report_duplicates(self, origin: Origin, note: Note, *, fix: str) -> None:
        """Raise a `Refusal` for any duplicate, but only note one inside official test data."""
        if origin != "official" or self._has_training_duplicate:
            self.refuse_duplicates(fix=fix)
        elif self.duplicates:
            note(f"{self._describe_problem()}. The official split is imported unchanged.")

    def refuse_duplicates(self, *, fix: str) -> None:
        if self.duplicates:
            raise Refusal.from_mismatch(
                self._describe_problem(), expected="each test motion in one recording", fix=fix
            )

    def _describe_problem(self) -> str:
        return (
            "The same motion occurs twice, perhaps turned or mirrored, which reveals test answers: "
            f"{format_list(self.duplicates)}"
        )


def hash_poses(poses: Floats) -> Indices:
    """Hash each of `poses`, (..., joints, 3) in metres with z up, to the millimetre.

    The hash is invariant to translation, heading and mirroring. It ignores the order of joints,
    since a mirrored copy swaps left and right.
    """
    x, y, z = np.moveaxis(centre_poses(1000 * poses), -1, 0)
    radii, heights = (np.rint(values).astype(np.int64) for values in (np.sqrt(x * x + y * y), z))
    joints = np.sort(radii * 2**20 + heights, axis=-1)
    hashes: Indices = joints @ np.random.default_rng(0).integers(2**62, size=joints.shape[-1])
    return hashes
