"""Student's t distribution, for any real degrees of freedom from 1 up."""

from functools import cache

import numpy as np

from motionboard.evaluator.protocol import Floats

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_FRACTIONS = (_NODES + 1) / 2
# More degrees of freedom would narrow a 95% interval by less than 0.3%.
_MAX_DEGREES_OF_FREEDOM = 500
_DEGREES_GRID = np.geomspace(1, _MAX_DEGREES_OF_FREEDOM, 600)


def compute_two_sided_p(t: Floats, degrees: Floats) -> Floats:
    """Return P(|T| >= |`t`|), where T has `degrees` degrees of freedom."""
    degrees = np.minimum(degrees, _MAX_DEGREES_OF_FREEDOM)
    tail = _integrate_density(np.arctan2(np.sqrt(degrees), np.abs(t)), degrees)
    p: Floats = np.minimum(tail / _integrate_density(np.array(np.pi / 2), degrees), 1)
    return p


def compute_critical_t(alpha: float, degrees: Floats) -> Floats:
    """Return the t statistic with two-sided p-value `alpha` at `degrees` degrees of freedom."""
    t: Floats = np.exp(
        np.interp(-1 / degrees, -1 / _DEGREES_GRID, _compute_log_critical_values(alpha))
    )
    return t


def _integrate_density(angle: Floats, degrees: Floats) -> Floats:
    """Integrate sin(u)^(degrees - 1), the density for t = √degrees / tan(u), from 0 to `angle`.

    The quadrature nodes are squared, which smooths the integrand near 0 for fractional `degrees`.
    """
    densities = np.sin(angle[..., None] * _FRACTIONS**2) ** (degrees[..., None] - 1)
    area: Floats = angle * (densities @ (_FRACTIONS * _WEIGHTS))
    return area


@cache
def _compute_log_critical_values(alpha: float) -> Floats:
    low, high = np.zeros_like(_DEGREES_GRID), np.full_like(_DEGREES_GRID, -np.log(alpha))
    for _ in range(26):
        middle = (low + high) / 2
        too_small = compute_two_sided_p(np.exp(middle), _DEGREES_GRID) > alpha
        low, high = np.where(too_small, middle, low), np.where(too_small, high, middle)
    return high
