"""The distributions. Names, argument order and parameterisation are NumPyro's."""

from .runtime.distributions import *  # noqa: F403
