import numpy as np
import pytest

from sitegraph.inference.density.comparison import (
    LOG_LIKELIHOOD_TOLERANCE,
    RESULT_TOLERANCE,
    SITE_TOLERANCE,
    matches_reference,
)


@pytest.mark.parametrize(
    ("actual", "reference", "tolerance", "expected"),
    [
        ([np.nan, np.inf], [np.nan, np.inf], SITE_TOLERANCE, True),
        ([1.0, 1.0], 1.0, SITE_TOLERANCE, False),
        (1.0, None, SITE_TOLERANCE, False),
        ([1e6, 0.5], [1e6, 0.0], SITE_TOLERANCE, True),
        ([np.inf, 0.5], [np.inf, 0.0], SITE_TOLERANCE, False),
        ([1e6, 1e-8], [1e6, 0.0], RESULT_TOLERANCE, False),
        (-36.0, -np.inf, LOG_LIKELIHOOD_TOLERANCE, True),
        (-36.0, -np.inf, SITE_TOLERANCE, False),
        (-50.0, -60.0, LOG_LIKELIHOOD_TOLERANCE, False),
    ],
)
def test_matches_reference_applies_tolerance(actual, reference, tolerance, expected):
    assert matches_reference(actual, reference, tolerance) == expected
