import ast
import ctypes

import numpy as np
import pytest

import sitegraph as sg
from sitegraph import dist, factor, model, observe, sample
from sitegraph.analyzer.expressions.tensor import TENSOR_RULES
from sitegraph.inference.compiler import kernels
from sitegraph.inference.compiler.codegen.syntax_tree import (
    For,
    Function,
    Literal,
    Name,
    Operator,
    Return,
    build_binary,
    format_expression,
    instantiate_template,
    walk_statements,
)
from sitegraph.inference.compiler.jit import compile_function
from sitegraph.inference.compiler.kernels.intrinsics import jit_without_refcounts
from sitegraph.inference.compiler.llvm.numba_internals import cpu_target
from sitegraph.inference.compiler.lowering import lower_to_llvm
from sitegraph.inference.density.density_kernel import emit_density_kernel, emit_simd_kernel
from sitegraph.inference.density.native_target import NativeTarget
from sitegraph.inference.density.target import NumpyTarget
from sitegraph.inference.parallel.thread_pool import ThreadPool
from sitegraph.runtime.operations import OPERATIONS, NativeForm, Routine


def build_function(*body):
    return Function("A test.", {"math": ["inf"]}, list(map(Name, "abcdef")), body)


def build_random_expression(rng, depth):
    if not depth:
        return Literal(float(rng.choice([-3.0, -0.5, 1.5, 2.0, 7.0])))
    if rng.random() < 0.2:
        return Operator("-", (build_random_expression(rng, depth - 1),))
    left, right = (build_random_expression(rng, rng.integers(depth)) for _ in range(2))
    return build_binary(left, str(rng.choice(["+", "-", "*"])), right)


def compute_gradients(target, points):
    with ThreadPool() as thread_pool:
        return target.compute_gradients(points, thread_pool)


@pytest.mark.parametrize("seed", range(8))
def test_printed_source_evaluates_as_compiled_tree(seed):
    function = build_function(Return(build_random_expression(np.random.default_rng(seed), 8)))
    namespace = {}
    exec(function.source, namespace)
    compiled = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_int64] * 6)(compile_function(function))
    assert compiled(*[0] * 6) == namespace["log_density"](*[0] * 6)


def test_native_templates_print_as_declared():
    names = "wxyz"  # a template may use fewer operands
    for operation in OPERATIONS.values():
        printed = format_expression(instantiate_template(operation.native, list(map(Name, names))))
        assert ast.dump(ast.parse(printed)) == ast.dump(ast.parse(operation.native.format(*names)))


def test_unsupported_template_raises():
    with pytest.raises(ValueError, match="unsupported syntax"):
        instantiate_template("{} if {} else 0", [Name("x"), Name("y")])


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (ast.Pass(), "cannot lower the statement"),
        (Return("a + b"), "cannot lower the expression"),
        (For(Name("i"), (Literal(0), Literal(9), Literal(2)), []), "step of a loop must be -1"),
    ],
)
def test_lowering_rejects_unknown_nodes(statement, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lower_to_llvm(build_function(statement, Return(Literal(0.0))), "invalid", cpu_target.target_context)


def test_site_names_do_not_become_code():
    names = ["special_gammaln(", "x = 1\nreturn 0.0", "work", "maximum(t_1 - 1, 0)", "σ", "for", "1st"]

    @model
    def named():
        for index, name in enumerate(names):
            factor(name + "!", -(sample(name, dist.Normal(index, 1)) ** 4))

    plan = sg.plan(named(), collapse=False)
    assert sum(isinstance(node, ast.Return) for node in ast.walk(ast.parse(plan.source))) == 2
    points = np.random.default_rng(0).normal(size=(3, len(names)))
    actual, expected = (compute_gradients(target(plan.density), points) for target in (NativeTarget, NumpyTarget))
    np.testing.assert_allclose(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1])


@pytest.mark.parametrize("length", [2, 3, 4, 9])
def test_scan_peeling_stays_within_loop_bounds(length):
    @model
    def delayed(y):
        rate, level = sample("rate", dist.Normal(0, 1)), 0.0
        for t in range(len(y)):
            level = np.tanh(rate * level + np.maximum(t - 4, 0) + 0.5)
        observe("y", dist.Normal(level, 1), y[-1])

    density = sg.plan(delayed(np.ones(length)), collapse=False).density
    loops = [
        statement
        for statement in walk_statements(emit_density_kernel(density).function.body)
        if isinstance(statement, For)
    ]
    assert all(limit.value <= length for loop in loops for limit in loop.limits if isinstance(limit, Literal))
    points = np.array([[-0.7], [0.4]])
    actual, expected = (compute_gradients(target(density), points) for target in (NativeTarget, NumpyTarget))
    np.testing.assert_allclose(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1])


def compute_row_norms(matrix, result, scratch, row_count, column_count):
    for row in range(row_count):
        scratch[row] = 0.0
        for column in range(column_count):
            scratch[row] += matrix[row * column_count + column] ** 2
        result[row] = scratch[row] ** 0.5


ROW_NORMS = Routine(
    "row_norms",
    lambda matrix: np.linalg.norm(matrix, axis=-1),
    ndim=2,
    adjoints=lambda adjoint, norms, matrix: ((adjoint / norms)[:, None] * matrix,),
    native=NativeForm("row_norms", scratch_size=lambda shape: shape[0], size_arguments=lambda _, shape: shape),
    result_shape=lambda shape: shape[:1],
)


def test_routine_declaration_gives_shape_gradient_and_native_code(monkeypatch):
    monkeypatch.setattr(kernels, "row_norms", jit_without_refcounts(compute_row_norms), raising=False)
    monkeypatch.setitem(TENSOR_RULES, np.linalg.norm, lambda matrix, axis: ROW_NORMS(matrix))
    weights = np.arange(6.0).reshape(2, 3)

    @model
    def penalized():
        factor("f", -np.sum(weights * np.linalg.norm(sample("x", dist.Normal(0, 1), shape=(2, 3, 4)), axis=-1)))

    density = sg.plan(penalized(), collapse=False).density
    x = np.random.default_rng(0).normal(size=(5, 2, 3, 4))
    norms = np.linalg.norm(x, axis=-1)
    expected_values = -(0.5 * x**2).sum(axis=(1, 2, 3)) - (weights * norms).sum(axis=(1, 2)) - 12 * np.log(2 * np.pi)
    expected_gradients = -x - (weights / norms)[..., None] * x
    for target in (NumpyTarget, NativeTarget):
        values, gradients = compute_gradients(target(density), x.reshape(5, -1))
        np.testing.assert_allclose(values, expected_values)
        np.testing.assert_allclose(gradients, expected_gradients.reshape(5, -1))
    assert emit_simd_kernel(density) is None
