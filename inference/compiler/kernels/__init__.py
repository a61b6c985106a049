"""Exports the functions and constants that generated kernels refer to by name."""

import math
from math import inf, nan

from .elimination import compute_marginals, eliminate_variables
from .intrinsics import (
    broadcast_lanes,
    ceil,
    clear_buffer,
    floor,
    maximum,
    minimum,
    offset_ints,
    offset_reals,
    offset_vectors,
    rint,
    select,
    times,
)
from .linalg import (
    cholesky,
    cholesky_adjoint,
    cumsum,
    determinant,
    differentiate_gaussian_integral,
    integrate_gaussian,
    integrate_gaussian_simd,
    solve,
    solve_lower,
)
from .special_functions import *  # noqa: F403

MIN_INTEGER = -(2**63)
