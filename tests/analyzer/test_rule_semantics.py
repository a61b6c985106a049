"""Every rule gives the value of the real function or declines, for each dtype, and on NaN and infinities.

Each operand is `TABLE[k]` for a latent `k`, so that it is symbolic in the walk and has the table's type in reference
execution. One walk then serves many seeded values of `k`.
"""

import math
import re
import warnings

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats

import sitegraph as sg
from sitegraph.analyzer.expressions import scipy_rules
from sitegraph.analyzer.expressions.evaluator import Evaluator
from sitegraph.analyzer.expressions.overflow import find_overflow
from sitegraph.analyzer.expressions.tensor import TENSOR_RULES, Tensor, get_dimension_axes
from sitegraph.analyzer.walker import walk_with_result
from sitegraph.inference.density.native_target import NativeTarget
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.parallel.thread_pool import ThreadPool

from . import rule_cases

HEADER = """
import math
import numpy as np, scipy.linalg as sl, scipy.special as sp, scipy.stats as st
from sitegraph import *

def load_table():
    # sitegraph would treat a NaN in a global array as missing, and would widen its narrow integers.
    return np.frombuffer(TABLE_BYTES, TABLE_DTYPE) if TABLE is None else TABLE

def store(dtype, value):
    array = np.zeros(3, dtype)
    array[:] = value
    return array

def accumulate(dtype, value):
    array = np.zeros(2, dtype)
    np.add.at(array, [0, 1, 0], value)
    return array
"""
SHAPES = {"x": (), "y": (), "v": (3,), "w": (3,), "m": (2, 3), "s": (3, 3), "e": (0,)}
TABLES = {
    "float": np.array([-2.5, -1.0, -0.3, 0.0, 0.5, 1.0, 2.0, 3.7]),
    "nonfinite": np.array([-1.5, 0.0, 0.5, 2.0, 1.0, np.nan, np.inf, -np.inf]),
    "int": np.array([-3, -2, -1, 0, 1, 2, 3, 15]),
    "bool": np.array([True, False] * 4),
    "int8": np.array([-128, -100, -1, 0, 1, 2, 100, 127], np.int8),
    "uint8": np.array([0, 1, 2, 3, 4, 100, 200, 255], np.uint8),
    "float32": np.array([-2.5, -1.0, -0.25, 0.0, 0.5, 1.0, 2.0, 3.75], np.float32),
    "python_int": [-3, -2, -1, 0, 1, 2, 3, 15],
    "python_bool": [True, False] * 4,
}
POINT_COUNT = 40


def set_table(module, table):
    module.TABLE = table
    if isinstance(table, np.ndarray):
        module.TABLE, module.TABLE_BYTES, module.TABLE_DTYPE = None, table.tobytes(), table.dtype.str


def find_operands(formula):
    return sorted(set(re.findall(r"(?<![\w.'])[xyvwmse](?![\w'])", formula)))


def evaluate_reference(code, namespace):
    """None where the function raises or leaves the real numbers, since the run then has no value to compare."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            value = np.asarray(eval(code, namespace))
        except ArithmeticError, ValueError, TypeError, IndexError:
            return None
    return value if value.dtype.kind in "biuf" else None


def compare_with_reference(module, formula, table_name):
    """Returns the number of points compared, which is 0 if the rule declines, and the first difference."""
    set_table(module, table := TABLES[table_name])
    model_ir, _ = walk_with_result(module.f())
    results = [site.value for site in model_ir.sites if site.name == "result"]
    if (
        not results
        or not isinstance(result := results[0], Tensor)
        or result.body.is_opaque
        or find_overflow([result.body])
    ):
        return 0, None
    rng, latents = (
        np.random.default_rng(0),
        [site.latent_variable for site in model_ir.sites if site.latent_variable is not None],
    )
    indices = [rng.integers(8, size=(POINT_COUNT, *latent.shape)) for latent in latents]
    [actual] = Evaluator([(result.body, get_dimension_axes(result.shape))], latents)(indices, POINT_COUNT)
    code, compared_count = compile(formula, "<formula>", "eval"), 0
    for point in range(POINT_COUNT):
        operands = {latent.name: table[k[point]] for latent, k in zip(latents, indices, strict=True)}
        if (expected := evaluate_reference(code, vars(module) | operands)) is None:
            continue
        compared_count += 1
        tolerance = 1e-5 if expected.dtype == np.float32 or table_name == "float32" else 1e-10
        # The kind of a scalar may be wider: `max(0, 0.5)` and `2 ** -1` have types that depend on the values.
        has_kind = not result.ndim or (result.kind == "bool") == (expected.dtype == bool)
        with np.errstate(over="ignore"):
            value = actual[point].astype(np.float32) if expected.dtype == np.float32 else actual[point]
        if not (
            expected.shape == result.shape
            and has_kind
            and np.allclose(value, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        ):
            return compared_count, f"{table_name}: {operands} gives {actual[point]!r}, expected {expected!r}"
    return compared_count, None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy warns of the mean of an empty array
@pytest.mark.parametrize("formula", rule_cases.FORMULAS)
def test_rule_matches_library_function_or_declines(formula, module_from):
    names = find_operands(formula)
    lines = [f"{name} = table[sample('{name}', dist.DiscreteUniform(0, 7), shape={SHAPES[name]})]" for name in names]
    module = module_from(
        HEADER
        + "\n    ".join(["@model\ndef f():", "table = load_table()", *lines, f"deterministic('result', {formula})"])
    )
    table_names = [name for name in TABLES if isinstance(TABLES[name], np.ndarray) or set(names) <= {"x", "y"}]
    if formula in rule_cases.FINITE_ONLY:
        table_names.remove("nonfinite")
    counts, differences = zip(*(compare_with_reference(module, formula, name) for name in table_names), strict=True)
    assert not any(differences), "\n".join(filter(None, differences))
    assert any(counts) == (formula not in rule_cases.DECLINED)


def test_rule_cases_cover_all_rules():
    scipy_rules.register_imported_modules()
    namespace = {"np": np, "sp": scipy.special, "sl": scipy.linalg, "st": scipy.stats, "math": math}
    formulas = " ".join(set(rule_cases.FORMULAS) - set(rule_cases.DECLINED))
    called = {eval(name, namespace) for name in re.findall(r"\b((?:np|sp|sl|st|math)\.[\w.]+)\(", formulas)}
    assert set(TENSOR_RULES) - called == {Tensor.__getitem__}


NATIVE_MODEL = """
def encode(value):
    return np.sum(np.where(np.isnan(value * 1.0), 0.37, np.arctan(value * 1.0)))

@model
def f():
    k = np.clip((sample("z", dist.Flat(), shape=14) + 0.0).astype(int), 0, 7)
    table = load_table()
    x, y, v, w, m = table[k[0]], table[k[1]], table[k[2:5]], table[k[5:8]], table[k[8:]].reshape(2, 3)
"""
NATIVE_FORMULAS = {
    "nonfinite": [
        *rule_cases.ELEMENTWISE,
        *(
            "np.max(v)",
            "np.min(m, 1)",
            "np.argmax(v)",
            "np.sort(v)",
            "np.searchsorted([0, 1], v)",
            "sp.logsumexp(v, b=[2, -1, 1])",
        ),
    ],
    "int": [
        *rule_cases.expand_templates(["v {} w"], "// % * <"),
        *("np.sign(v)", "v ** 3", "np.prod(v)", "math.comb(abs(x), abs(y))", "math.factorial(abs(x))", "np.sort(v)"),
    ],
    "bool": ["m @ v", "v + w", "np.max(m, 0)", "np.min(v)", "np.diff(v)", "np.cumsum(v)", "np.sort(v)", "~x", "x + y"],
    "int8": ["v * w", "v - w", "-v", "abs(v)", "m @ v", "np.diff(v)", "np.sum(v)"],
}


@pytest.mark.parametrize(("table_name", "is_global"), [*((name, False) for name in NATIVE_FORMULAS), ("int8", True)])
def test_native_code_equals_reference_execution(table_name, is_global, module_from):
    formulas = [formula for formula in NATIVE_FORMULAS[table_name] if not re.search("bitwise|invert", formula)]
    lines = [f"    factor(('f', {i}), {1 + i / 7} * encode({formula}))" for i, formula in enumerate(formulas)]
    module = module_from(HEADER + NATIVE_MODEL + "\n".join(lines))
    set_table(module, TABLES[table_name])
    if is_global:
        module.TABLE = TABLES[table_name]
    plan = sg.plan(program := module.f(), collapse=False)
    assert plan.density is not None, plan.obstacle
    points = np.random.default_rng(0).uniform(0, 8, size=(POINT_COUNT, 14))
    with np.errstate(all="ignore"):
        expected = [sg.log_density(program, {"z": point}) for point in points]
    with ThreadPool() as workers:
        for target in (NumpyTarget(plan.density), NativeTarget(plan.density)):
            np.testing.assert_allclose(target.compute_log_densities(points, workers), expected, rtol=1e-9)
