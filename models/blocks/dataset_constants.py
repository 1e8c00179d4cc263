"""The per-dataset constants of the stochastic baselines, from their released code.

Unlike hyperparameters, they cannot be overridden and are not stored with a run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from torch import Tensor

from motionboard.models.blocks import angles


@dataclass(frozen=True)
class DatasetConstants:
    compute_cosines: Callable[[angles.Joints], list[Tensor]]
    """The joint angles that the angle loss constrains."""
    neighbour_stride: int
    """Frames between the training windows that are candidate neighbours."""
    min_future_distance_m: float
    """A neighbour's future must differ by this much. From the index file names of GSPS."""
    gsps_frequencies: int
    gsps_diversity_scales: tuple[float, float]
    """Scales of the L1 distance between two futures of the legs, and of the upper body."""
    stars_frequencies: int
    divsamp_constant_fraction: Fraction
    """The fraction of the autoencoder's epochs before its learning rate decays."""
    humanmac_frequencies: int
    humanmac_layers: int
    humanmac_condition_probability: float
    unlinked_joints: tuple[str, ...] = ()
    """Joints that the adjacency of STARS and SLD does not link to their parents."""


DATASET_CONSTANTS = {
    "h36m": DatasetConstants(
        compute_cosines=angles.compute_h36m_cosines,
        neighbour_stride=20,
        min_future_distance_m=0.1,
        gsps_frequencies=10,
        gsps_diversity_scales=(100, 300),
        stars_frequencies=20,
        divsamp_constant_fraction=Fraction(100, 2000),
        humanmac_frequencies=20,
        humanmac_layers=8,
        humanmac_condition_probability=1,
        # In the released code, their parents are joints that the protocol drops.
        unlinked_joints=("Left shoulder", "Right shoulder"),
    ),
    "humaneva": DatasetConstants(
        compute_cosines=angles.compute_humaneva_cosines,
        neighbour_stride=15,
        min_future_distance_m=0.01,
        gsps_frequencies=8,
        gsps_diversity_scales=(15, 50),
        stars_frequencies=8,
        divsamp_constant_fraction=Fraction(150, 2000),
        humanmac_frequencies=10,
        humanmac_layers=4,
        humanmac_condition_probability=0.5,
    ),
}
