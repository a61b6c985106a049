"""Lowers a generated function's syntax tree to LLVM in one pass, with numba's code generator.

numba's own front end takes a third of a second to load, and infers types by iterating over the whole function, which
takes seconds for the thousand lines of a filter or an ODE. Generated code needs none of that: a variable has the type
of its first value, and the kernels that it calls come compiled from the cache.
"""

import functools
import importlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from .codegen.syntax_tree import (
    Assign,
    Expression,
    For,
    Function,
    FunctionCall,
    If,
    Literal,
    Name,
    Operator,
    Parenthesized,
    Return,
    Statement,
    Subscript,
    walk_tree,
)
from .kernels import special_functions
from .kernels.intrinsics import FASTMATH_FLAGS, INT_POINTER, REAL_POINTER
from .llvm.numba_internals import Dispatcher, FastMathOptions, cgutils, fastmathpass
from .llvm.operators import OPERATORS, SCALAR_TYPES, convert_value
from .llvm.simd_type import SimdVectorType, get_element_type, match_vector_width, promote_vector_types
from .simd_layout import SIMD_WIDTH

_PARAMETER_TYPES = (REAL_POINTER, REAL_POINTER, REAL_POINTER, INT_POINTER, REAL_POINTER, types.int64)
_LITERAL_TYPES = {bool: types.boolean, int: types.int64, float: types.float64}
_UNARY_OPERATORS: dict[str, Callable[..., Any]] = {"-": operator.neg, "not": operator.not_}
_BINARY_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": special_functions.floor_divide,
    "%": special_functions.remainder,
    "**": special_functions.power,
    "&": operator.and_,
    "|": operator.or_,
    ">>": operator.rshift,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}
_SCALAR_ONLY_KERNELS = (special_functions.floor_divide, special_functions.remainder, special_functions.power)
_HIGH_LATENCY_FUNCTIONS = ("exp", "expit", "log", "softplus")
_MAX_BLOCK_STATEMENT_COUNT = 100


class _TypedValue(NamedTuple):
    """An LLVM value and its numba type. For an address, `type` is that of the pointee."""

    value: Any
    type: Any


def lower_to_llvm(function: Function, symbol: str, context: Any) -> Any:
    """Return a finalized numba library that exports `function` as `symbol`, with the C calling convention.

    `context` is numba's CPU target context.
    """
    library = context.codegen().create_library(symbol)
    module = library.create_ir_module(symbol)
    prototype = ir.FunctionType(ir.DoubleType(), list(map(context.get_value_type, _PARAMETER_TYPES)))
    definition = ir.Function(module, prototype, symbol)
    builder = ir.IRBuilder(definition.append_basic_block())
    lowering = _Lowering(context, builder, library, _import_globals(function.imports))
    for parameter, value, numba_type in zip(function.parameters, definition.args, _PARAMETER_TYPES, strict=True):
        lowering.store_value(parameter, _TypedValue(value, numba_type))
    lowering.lower_statements(function.body)
    fastmathpass.rewrite_module(module, FastMathOptions(FASTMATH_FLAGS))
    library.enable_object_caching()
    library.add_ir_module(module)
    library.finalize()
    return library


def _import_globals(imports: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """The global namespace of a function with these `Function.imports`."""
    namespace: dict[str, Any] = {"abs": abs, "float": float}
    for module, names in imports.items():
        members = vars(importlib.import_module(module))
        namespace |= members if "*" in names else {name: members[name] for name in names}
    return namespace


def _should_interleave(loop: For) -> bool:
    """Whether `loop` is innermost and calls a high-latency function."""
    return not any(isinstance(statement, For) for statement in loop.body) and any(
        isinstance(node, FunctionCall) and node.function in _HIGH_LATENCY_FUNCTIONS for node in walk_tree(loop.body)
    )


class _Lowering:
    """Appends instructions to `builder`, and links the kernels that they call from `namespace` into `library`."""

    def __init__(self, context: Any, builder: Any, library: Any, namespace: Mapping[str, Any]) -> None:
        self._context = context
        self._builder = builder
        self._library = library
        self._namespace = namespace
        self._variables: dict[Name, _TypedValue] = {}
        self._loop_depth = 0
        self._overloads: dict[tuple[Any, ...], tuple[Any, Any] | None] = {}

    # Statements

    def lower_statements(self, statements: Sequence[Statement]) -> None:
        for count, statement in enumerate(statements, 1):
            if count % _MAX_BLOCK_STATEMENT_COUNT == 0 and not self._loop_depth:
                self._split_block(count)
            match statement:
                case Assign(target, value, ""):
                    self.store_value(target, self._lower_expression(value))
                case Assign(target, value, symbol):
                    self.store_value(target, self._lower_expression(Operator(symbol, (target, value))))
                case FunctionCall():
                    self._lower_expression(statement)
                case For():
                    self._lower_loop(statement)
                case If(condition, body):
                    with self._builder.if_then(self._lower_expression(condition).value):
                        self.lower_statements(body)
                case Return(value):
                    self._builder.ret(self._cast_value(self._lower_expression(value), types.float64))
                case _:
                    raise TypeError(f"cannot lower the statement {statement!r}")

    def _split_block(self, count: int) -> None:
        """Add a return that is never taken, since code generation is quadratic in the length of a basic block.

        Its condition compares the last argument, which is never negative, with `-count`.
        """
        last_argument = self._builder.function.args[-1]
        with self._builder.if_then(self._builder.icmp_signed("==", last_argument, last_argument.type(-count))):
            self._builder.ret(ir.DoubleType()(math.nan))

    def _lower_loop(self, loop: For) -> None:
        builder = self._builder
        limits = loop.limits if len(loop.limits) > 1 else (Literal(0), *loop.limits)
        is_reversed = len(limits) > 2
        if is_reversed and limits[2:] != (Literal(-1),):
            raise ValueError(f"the step of a loop must be -1, got {limits[2:]!r}")
        start, stop = (self._lower_expression(limit).value for limit in limits[:2])
        with cgutils.for_range(builder, builder.sub(start, stop) if is_reversed else builder.sub(stop, start)) as state:
            index = (builder.sub if is_reversed else builder.add)(start, state.index, flags=["nsw"])
            self.store_value(loop.variable, _TypedValue(index, types.int64))
            self._loop_depth += 1
            self.lower_statements(loop.body)
            self._loop_depth -= 1
            latch = builder.block
        if _should_interleave(loop):
            latch.terminator.set_metadata("llvm.loop", self._build_interleave_metadata())

    def _build_interleave_metadata(self) -> Any:
        """By default LLVM does not interleave a long loop body, which is then bound by the latency of a polynomial."""
        add_metadata = self._builder.module.add_metadata
        metadata = add_metadata([self._builder.block.name])
        metadata.operands = (metadata, add_metadata(["llvm.loop.interleave.count", ir.IntType(32)(2)]))
        return metadata

    # Memory

    def _lower_address(self, access: Name | Subscript) -> _TypedValue:
        if isinstance(access, Name):
            return self._variables[access]
        pointer = self._lower_expression(access.pointer)
        offset = self._lower_expression(access.offset)
        return _TypedValue(self._builder.gep(pointer.value, [offset.value], inbounds=True), pointer.type.dtype)

    def store_value(self, target: Name | Subscript, value: _TypedValue) -> None:
        """The first store to a variable declares it, with the type of `value`."""
        if isinstance(target, Name) and target not in self._variables:
            self._variables[target] = _TypedValue(cgutils.alloca_once(self._builder, value.value.type), value.type)
        address = self._lower_address(target)
        self._set_alias_type(self._builder.store(self._cast_value(value, address.type), address.value), target)

    def _set_alias_type(self, instruction: Any, access: Name | Subscript) -> None:
        """No two pointers overlap. A distinct alias type for each tells LLVM so, which lets loops vectorize."""
        if isinstance(access, Subscript):
            add_metadata = self._builder.module.add_metadata
            offset = ir.IntType(64)(0)
            alias_type = add_metadata([access.pointer.identifier, add_metadata(["sitegraph"]), offset])
            instruction.set_metadata("tbaa", add_metadata([alias_type, alias_type, offset]))

    # Expressions

    def _cast_value(self, value: _TypedValue, numba_type: Any) -> Any:
        return convert_value(self._builder, value.value, self._context.get_value_type(numba_type))

    def _lower_expression(self, expression: Expression) -> _TypedValue:
        match expression:
            case Name(identifier) if expression not in self._variables:
                return self._lower_constant(self._namespace[identifier])
            case Name() | Subscript():
                address = self._lower_address(expression)
                load = self._builder.load(address.value)
                self._set_alias_type(load, expression)
                return _TypedValue(load, address.type)
            case Literal(value):
                return self._lower_constant(value)
            case Parenthesized(operand):
                return self._lower_expression(operand)
            case Operator(symbol, operands):
                function = (_UNARY_OPERATORS if len(operands) == 1 else _BINARY_OPERATORS)[symbol]
                return self._lower_call(function, list(map(self._lower_expression, operands)))
            case FunctionCall(name, operands):
                root, *attributes = name.split(".")
                function = functools.reduce(getattr, attributes, self._namespace[root])
                return self._lower_call(function, list(map(self._lower_expression, operands)))
        raise TypeError(f"cannot lower the expression {expression!r}")

    def _lower_constant(self, value: bool | int | float) -> _TypedValue:
        numba_type = _LITERAL_TYPES[type(value)]
        return _TypedValue(self._context.get_value_type(numba_type)(value), numba_type)

    # Calls

    def _lower_call(self, function: Any, args: Sequence[_TypedValue]) -> _TypedValue:
        key = (id(function), *(arg.type for arg in args))
        if key not in self._overloads:
            self._overloads[key] = self._resolve_overload(function, key[1:])
        if (overload := self._overloads[key]) is None:
            return self._scalarize_call(function, args)
        signature, build_call = overload
        values = [self._cast_value(arg, numba_type) for arg, numba_type in zip(args, signature.args, strict=True)]
        return _TypedValue(build_call(self._builder, values), signature.return_type)

    def _scalarize_call(self, function: Any, args: Sequence[_TypedValue]) -> _TypedValue:
        """Call the scalar `function` once for each lane of `args`, and pack the results into a vector."""

        def extract_lane(arg: _TypedValue, lane: Any) -> _TypedValue:
            if not isinstance(arg.type, SimdVectorType):
                return arg
            return _TypedValue(self._builder.extract_element(arg.value, lane), arg.type.element)

        lanes = list(map(ir.IntType(32), range(SIMD_WIDTH)))
        results = [self._lower_call(function, [extract_lane(arg, lane) for arg in args]) for lane in lanes]
        vector_type = SimdVectorType(get_element_type(results[0].type))
        vector = self._context.get_value_type(vector_type)(None)
        for lane, result in zip(lanes, results, strict=True):
            vector = self._builder.insert_element(vector, self._cast_value(result, vector_type.element), lane)
        return _TypedValue(vector, vector_type)

    def _resolve_overload(self, function: Any, arg_types: tuple[Any, ...]) -> tuple[Any, Any] | None:
        """Return the signature of `function` for `arg_types`, and a function of (builder, args) that emits the call.

        Returns None if `arg_types` include a vector and `function` takes only scalars.
        """
        context = self._context
        is_simd = promote_vector_types(*arg_types) is not None
        if builtin := OPERATORS.get(function):
            operand_type = promote_vector_types(*arg_types, min_type=builtin.min_type) or max(
                [builtin.min_type, *arg_types], key=SCALAR_TYPES.index
            )
            result_type = match_vector_width(operand_type, builtin.result_type) if builtin.result_type else operand_type
            return result_type(*[operand_type] * builtin.arity), lambda builder, args: builtin.build(builder, *args)
        if isinstance(function, types.ExternalFunction):
            return None if is_simd else self._declare_external(function.symbol, function.sig)
        if function.__module__ == math.__name__:  # its functions have the names of C's
            signature = types.float64(*[types.float64] * len(arg_types))
            return None if is_simd else self._declare_external(function.__name__, signature)
        if not isinstance(function, Dispatcher):
            signature, lower_intrinsic = function.__wrapped__(context.typing_context, *arg_types)
            return signature, lambda builder, args: lower_intrinsic(context, builder, signature, args)
        if is_simd and function in _SCALAR_ONLY_KERNELS:
            return None
        function.compile(arg_types)
        kernel: Any = function.overloads[arg_types]
        self._library.add_linking_library(kernel.library)

        def build_call(builder: Any, args: Sequence[Any]) -> Any:
            status, result = context.call_internal_no_propagate(builder, kernel.fndesc, kernel.signature, args)
            if not self._loop_depth and kernel.signature.return_type != types.none:
                status.code.attributes.add("noinline")  # nothing vectorizes here, and inlining slows compilation
            return result

        return kernel.signature, build_call

    def _declare_external(self, symbol: str, signature: Any) -> tuple[Any, Any]:
        """The overload that calls `symbol`, a pure C function that returns a double."""
        prototype = ir.FunctionType(ir.DoubleType(), list(map(self._context.get_value_type, signature.args)))
        function = cgutils.insert_pure_function(self._builder.module, prototype, symbol)
        return signature, lambda builder, args: builder.call(function, args)
