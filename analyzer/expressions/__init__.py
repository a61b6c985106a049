"""The intermediate representation of a model's computations: scalar expressions over named axes."""

# These modules register the rules that `Tensor` dispatches to, and the formatter of `Expr`.
from . import indexing, numpy_rules, printing, reduction_rules

__all__ = ["indexing", "numpy_rules", "printing", "reduction_rules"]
