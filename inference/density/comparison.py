"""Compares values that were computed from expressions with those of reference execution."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Tolerance(NamedTuple):
    relative: float
    absolute: float
    relative_to_largest: float = 0.0
    """Added to `absolute`, times the largest finite reference magnitude, for elements that cancel to near zero."""
    probability: float = 0.0
    """For log probabilities: the absolute tolerance on their exponentials, unless both are far below 1 ulp."""


SITE_TOLERANCE = Tolerance(relative=1e-5, absolute=1e-6, relative_to_largest=1e-6)
RESULT_TOLERANCE = Tolerance(relative=1e-5, absolute=1e-9)
# A probability within a few ulps of 0 has no accurate log in either computation.
LOG_LIKELIHOOD_TOLERANCE = Tolerance(relative=1e-6, absolute=1e-6, probability=8 * math.ulp(1.0))


def matches_reference(actual: ArrayLike, reference: ArrayLike, tolerance: Tolerance = SITE_TOLERANCE) -> bool:
    """Whether `actual` has the shape of `reference`, and its elements within `tolerance`. NaN matches NaN."""
    actual = np.asanyarray(actual)
    reference = np.asanyarray(reference)
    if actual.shape != reference.shape or reference.dtype == object:
        return False
    largest = np.max(np.abs(reference.astype(float)), where=np.isfinite(reference), initial=0.0)
    absolute = tolerance.absolute + tolerance.relative_to_largest * largest
    matches = np.isclose(actual, reference, rtol=tolerance.relative, atol=absolute, equal_nan=True)
    if tolerance.probability:
        with np.errstate(all="ignore"):
            is_representable = np.maximum(actual, reference) > math.log(math.ulp(1.0)) - 1
            matches |= is_representable & (abs(np.exp(actual) - np.exp(reference)) < tolerance.probability)
    return bool(np.all(matches))
