"""Forward kinematics: joint positions from axis-angle rotations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from motionboard.evaluator.geometry import rotate_y_up_to_z_up
from motionboard.evaluator.protocol import Floats

# Positions are rounded to about a micrometre, so that a benchmark's hash does not depend on the
# last bit of a processor's tangent.
_STEPS_PER_METRE = 2.0**20
# Its columns are the axes with y up, in the coordinates with z up.
_ROOT_ORIENTATION = rotate_y_up_to_z_up(np.eye(3)).T[..., None]


@dataclass(frozen=True, eq=False)
class KinematicTree:
    """A skeleton whose root, joint 0, neither moves nor turns. A parent precedes its children."""

    parents: Sequence[int]
    offsets: Floats
    """From each joint's parent to it in the rest pose: (joints, 3) in metres with y up."""
    output_joints: Sequence[int]

    @cached_property
    def rotating_joints(self) -> list[int]:
        """The joints whose rotations move an output joint."""
        ancestors = set()
        for joint in reversed(range(1, len(self.parents))):
            if joint in ancestors or joint in self.output_joints:
                ancestors.add(self.parents[joint])
        return sorted(ancestors - {0})

    def compute_positions(self, rotations: Floats) -> Floats:
        """Return the output joints in float32 metres with z up: (frames, joints, 3).

        `rotations`, (rotating joints, 3, frames), has axis-angle vectors that turn column vectors.
        """
        local = dict(zip(self.rotating_joints, _compute_matrices(rotations), strict=True))
        orientations, positions = {0: _ROOT_ORIENTATION}, {0: np.zeros(rotations.shape[1:])}
        for joint in sorted({*local, *self.output_joints} - {0}):
            parent = self.parents[joint]
            step = (_STEPS_PER_METRE * self.offsets[joint]) @ orientations[parent]
            positions[joint] = positions[parent] + step
            if joint in local:
                orientations[joint] = np.einsum("ijf,jkf->ikf", orientations[parent], local[joint])
        steps = np.array([np.rint(positions[joint]) for joint in self.output_joints], np.float32)
        # Adding zero turns -0.0 into 0.0.
        return np.ascontiguousarray(np.moveaxis(steps / _STEPS_PER_METRE + 0, -1, 0))


def _compute_matrices(rotations: Floats) -> Floats:
    """Return the matrices, (joints, 3, 3, frames), of axis-angle vectors, (joints, 3, frames).

    This is Rodrigues' formula in terms of t = tan(angle / 2), which needs no sine or cosine:
    1 + cos(angle) = 2 / (1 + t * t), and sin(angle) = t * (1 + cos(angle)).
    """
    angles = np.sqrt(np.einsum("jcf,jcf->jf", rotations, rotations))
    tangents = np.tan(angles / 2)
    tangent_vectors = rotations * (tangents / np.maximum(angles, 1e-30))[:, None]
    scales = 2 / (1 + tangents * tangents)
    sine_vectors, cosines = tangent_vectors * scales[:, None], scales - 1
    matrices: Floats = sine_vectors[:, :, None] * tangent_vectors[:, None]
    for first, second, third in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        matrices[:, first, first] += cosines
        matrices[:, third, second] += sine_vectors[:, first]
        matrices[:, second, third] -= sine_vectors[:, first]
    return matrices
