"""Intervals and paired tests that treat the recording, not the window, as the sampling unit.

The variance is the bias-reduced clustered one (CR2) of Bell and McCaffrey. Its degrees of freedom
are Satterthwaite's for the worst case, in which a recording's windows are perfectly correlated.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from motionboard.evaluator.protocol import Flags, Floats
from motionboard.evaluator.stats.student_t import compute_critical_t, compute_two_sided_p

ALPHA = 0.05
MIN_RECORDINGS = 3
# Two recordings give one degree of freedom, which is enough only if many strata are averaged.
_MIN_STRATA_OF_TWO = 8


@dataclass(frozen=True)
class Estimate:
    value: Floats
    standard_error: Floats
    degrees_of_freedom: Floats

    def compute_margin(self, comparison_count: int = 1) -> Floats:
        """Return the half-width of a 95% interval, Bonferroni-corrected for `comparison_count`."""
        critical_t = compute_critical_t(ALPHA / comparison_count, self.degrees_of_freedom)
        return self.standard_error * critical_t

    def compute_p_value(self, comparison_count: int = 1) -> Floats:
        """Return the two-sided p-value against 0, Bonferroni-corrected for `comparison_count`."""
        with np.errstate(divide="ignore"):
            t = np.divide(
                self.value, self.standard_error, np.zeros_like(self.value), where=self.value != 0
            )
        p: Floats = compute_two_sided_p(t, self.degrees_of_freedom)
        return np.minimum(p * comparison_count, 1)


@dataclass(frozen=True, eq=False)
class Clusters:
    """The recordings of a score, which is the mean over strata of each stratum's window mean."""

    strata: tuple[tuple[int, ...], ...]
    """For each stratum, the number of windows in each of its recordings."""
    first_index: int = 0
    """The index of the first of these recordings among all recordings of the benchmark."""

    @cached_property
    def recordings(self) -> slice:
        return slice(self.first_index, self.first_index + sum(map(len, self.strata)))

    @cached_property
    def has_enough_recordings(self) -> bool:
        required = 2 if len(self.strata) >= _MIN_STRATA_OF_TWO else MIN_RECORDINGS
        return min(map(len, self.strata)) >= required

    def estimate_mean(self, means: Floats) -> Estimate:
        """Estimate the score from `means`, (..., recordings). Requires `has_enough_recordings`."""
        weights, membership, stratum_degrees = self._design
        stratum_means = (means * weights) @ membership
        squares = (means - stratum_means @ membership.T) ** 2
        variances = (squares * (weights**2 / (1 - weights))) @ membership
        total = variances.sum(axis=-1, keepdims=True)
        uniform = np.full_like(variances, 1 / len(self.strata))
        fractions = np.divide(variances, total, uniform, where=total > 0)
        return Estimate(
            value=np.asarray(stratum_means.mean(axis=-1)),
            standard_error=np.asarray(np.sqrt(total[..., 0]) / len(self.strata)),
            degrees_of_freedom=np.asarray(1 / (fractions**2 / stratum_degrees).sum(axis=-1)),
        )

    @cached_property
    def _design(self) -> tuple[Floats, Floats, Floats]:
        """The recordings' weights and one-hot strata, and each stratum's degrees of freedom."""
        weights = [np.divide(sizes, sum(sizes)) for sizes in self.strata]
        membership = np.repeat(np.eye(len(weights)), list(map(len, weights)), axis=0)
        stratum_degrees = np.array(list(map(_compute_degrees_of_freedom, weights)))
        return np.concatenate(weights), membership, stratum_degrees


def _compute_degrees_of_freedom(weights: Floats) -> float:
    """Return tr(C)² / tr(C²), where C is the covariance of the scaled residuals."""
    scales = weights / np.sqrt(1 - weights)
    covariance = np.eye(len(weights)) - np.add.outer(weights, weights) + weights @ weights
    covariance *= np.outer(scales, scales)
    return float(np.trace(covariance) ** 2 / np.vdot(covariance, covariance))


def count_pairs(entry_count: int) -> int:
    return entry_count * (entry_count - 1) // 2


def find_ties_with_leader(p: Floats, leader: int) -> Flags:
    """Return a mask of the entries that do not differ significantly from entry `leader`.

    `p` has each entry's paired p-value against the leader. The leader is selected by its score, so
    the step-down correction counts all pairs of the remaining entries, from the smallest `p` up.
    """
    order = np.argsort(p)
    remaining_counts = np.arange(len(p), 0, -1)
    is_tied = np.empty(len(p), bool)
    adjusted_p = p[order] * remaining_counts * (remaining_counts - 1) / 2
    is_tied[order] = np.logical_or.accumulate(adjusted_p >= ALPHA)
    is_tied[leader] = True
    return is_tied
