"""Calls of every function that has a rule, as source text.

`x` and `y` are scalars, `v` and `w` have shape (3,), `m` has (2, 3), `s` has (3, 3) and `e` has (0,).
"""


def expand_templates(templates, names):
    return [template.format(name) for name in names.split() for template in templates]


UNARY_UFUNCS = """
    negative positive absolute fabs sign floor ceil rint trunc isnan isinf isfinite logical_not invert sqrt cbrt
    square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh
    arccosh arctanh deg2rad radians
"""
BINARY_UFUNCS = """
    add subtract multiply divide floor_divide remainder power float_power maximum minimum less less_equal greater
    greater_equal equal not_equal logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor logaddexp
    arctan2 hypot heaviside
"""
OPERATORS = "+ - * / // % ** & | ^ < <= == !="

ELEMENTWISE = [
    *expand_templates(["np.{}(v)"], UNARY_UFUNCS),
    *expand_templates(["np.{}(m, v)"], BINARY_UFUNCS),
    *("np.where(v, w, x)", "np.clip(v, x, y)", "np.clip(v, max=x)", "np.select([v > 0, w > 0], [v, w], x)"),
    *("np.round(v)", "np.around(v, 1)", "np.round(v, -1)", "max(x, y)", "min(x, y, 1)", "max(v)", "min(v)"),
]
SCALAR = [
    *expand_templates(["x {} y", "x {} 3"], OPERATORS),
    *("-x", "+x", "~x", "abs(x)", "not x", "x and y", "x or y", "x if y else 2", "x in v", "x < y < 2", "pow(x, 2)"),
    *("x * 100 + y", "x + v", "-v", "~v", "v + True", "v * 100", "v[0] + v[1]", "~v[0]", "v[1:] - v[:-1]", "x << 2"),
    *("(x > 0) + (y > 0)", "(x > 0) - (y > 0)", "~(x > 0)", "(x > 0) * (y > 0) + (v > 0)", "np.add(x, y)"),
    *("(float(x) > 0) + (float(y) > 0)", "~(math.tanh(x) > 0)", "(not x) + (not y)", "bool(x) + bool(y)"),
    *("float(x)", "int(x)", "bool(x)", "round(x)", "round(x, 1)", "np.float64(x)", "np.int64(x) * 100", "int(x) * 100"),
    *(
        "sum(v)",
        "sum(m)",
        "sum([x, y])",
        "sum(v, x)",
        "any(v)",
        "all([x, y])",
        "max([x, y, 0])",
        "max(0.0, x)",
        "max(m)",
    ),
    *(
        "sorted(v)[0]",
        "divmod(x, 3)[1]",
        "len(m) * x",
        "sum(int(a) * float(b) for a, b in zip(v > 0, w))",
        "max(a for a in v)",
    ),
    *expand_templates(
        ["math.{}(x)"],
        """exp expm1 log log1p log2 log10 exp2 sqrt cbrt sin cos tan sinh cosh tanh fabs isnan isinf isfinite asin acos
        atan asinh acosh atanh floor ceil trunc radians lgamma gamma erf erfc factorial""",
    ),
    *expand_templates(["math.{}(x, y)"], "hypot atan2 pow log comb"),
    *("math.fsum(v)", "math.prod(v)", "math.prod(m)", "math.prod([x, y])", "math.prod(e)", "math.prod(v, start=2)"),
]
REDUCTIONS = [
    *expand_templates(
        ["np.{}(m)", "np.{}(m, 1)", "np.{}(e)", "np.{}(x)"],
        "sum mean var std max min any all count_nonzero nansum argmax argmin cumsum cumprod prod",
    ),
    *expand_templates(["np.{}(m, axis=-2, keepdims=True)", "m.{}(0)"], "sum mean var max min any"),
    *("np.amax(v)", "np.amin(v)", "np.var(v, ddof=1)", "np.std(v, ddof=4)", "np.sum(m, 0, float)", "np.sum(m, (0, 1))"),
    *("np.average(m)", "np.average(v, weights=w)", "np.average(m, 0)", "np.trace(s)", "np.trace(s, 1)"),
    *("np.logaddexp.reduce(m)", "np.bincount([0, 2, 0], v)", "np.bincount(np.abs(v) % 2, minlength=2)"),
    *(
        "np.sort(v)",
        "np.sort(m, 0)",
        "np.sort(m, None)",
        "np.searchsorted(np.sort(v), w)",
        "np.searchsorted([0, 1, 2], v, 'right')",
    ),
    *("np.searchsorted([0, 2, np.nan], v, side='right')", "np.searchsorted([2, 0, 1, -3], v)"),
    *("np.interp(v, [-1, 0, 2], [3, 1, 4])", "np.interp(v, [-1, 0, 2], w)", "np.interp(v, [0, 0, 2], [3, 1, 4])"),
    *("np.interp(x, [1], [2])", "np.interp(v, [0, 1], [1, 2], 7)", "np.polyval(v, w)", "np.polyval([1, 2], x)"),
]
PRODUCTS = [
    *expand_templates(
        ["np.{}(m, v)", "np.{}(v, w)"], "matmul dot inner vecdot outer kron add.outer subtract.outer multiply.outer"
    ),
    *(
        "m @ s",
        "v @ s",
        "m.dot(v)",
        "np.dot(x, y)",
        "np.dot(x, v)",
        "e @ e",
        "np.inner(m, s)",
        "np.inner(s[None], s[None])",
    ),
    *(
        "np.einsum('ij,j->i', m, v)",
        "np.einsum('ij->j', m)",
        "np.einsum('ii', s)",
        "np.einsum('ji', m)",
        "np.einsum('i,j', v, w)",
    ),
    *("np.convolve(v, w)", "np.convolve(v, w[:2], 'same')", "np.convolve(v[:2], w, mode='valid')"),
    *expand_templates(["np.linalg.norm({})"], "v m m,axis=1 v,1"),
]
REARRANGEMENTS = [
    *expand_templates(
        ["np.{}(m)", "np.{}(v)", "np.{}(x)"],
        """array asarray ascontiguousarray copy zeros_like ones_like shape ndim size atleast_1d atleast_2d ravel squeeze
        transpose matrix_transpose flip flipud fliplr diag diagonal tril triu diff""",
    ),
    *expand_templates(["np.{}([v, w])", "np.{}((m, m))"], "concatenate stack vstack hstack column_stack"),
    *expand_templates(["v.astype({})", "np.array(v, {})"], "float int bool np.int8 np.int32 np.float32"),
    *("np.astype(v, int) * 100", "v.astype(np.int32) * 2**30", "v.copy() * 100", "m.T * 100", "m.flatten() * 100"),
    *(
        "np.empty_like(v).shape[0] * x",
        "np.full_like(v, x)",
        "np.full_like(v, 2.5)",
        "np.full(2, x)",
        "np.full(2, x, int)",
    ),
    *("np.zeros_like(v) - 1", "np.broadcast_to(v, (2, 3))", "np.reshape(m, (3, 2))", "m.reshape(3, 2, order='F')"),
    *("np.expand_dims(v, 1)", "np.swapaxes(m, 0, 1)", "np.moveaxis(m, 0, -1)", "m.transpose(1, 0)", "np.size(m, 1)"),
    *(
        "np.concatenate([v, e])",
        "np.concatenate([m, m], 1)",
        "np.stack([v, w], -1)",
        "np.append(v, x)",
        "np.append(m, m, 0)",
    ),
    *("np.concatenate([v, w]) * 100", "np.append(v, w) * 100", "np.array([x, y]) * 100", "np.where(v > 0, v, w) * 100"),
    *("np.take(v, [True, False, True])", "np.take(m, [2, -1], 1)", "np.take([5, 7], v > 0)", "v.take(1)"),
    *(
        "np.take_along_axis(m, np.array([[2], [0]]), 1)",
        "np.repeat(v, [1, 0, 2])",
        "np.tile(v, (2, 2))",
        "np.roll(m, -1, 1)",
    ),
    *("np.delete(v, 1)", "np.pad(v, (1, 2))", "np.pad(v, 2, 'reflect')", "np.diag(v, 1)", "np.tril(s, -1)"),
    *(
        "np.diff(v, 2)",
        "np.diff(m, axis=0)",
        "np.diff(v, prepend=x)",
        "np.diff(v, n=0, prepend=x)",
        "np.diff(v, append=0)",
    ),
    *("np.linspace(x, y, 4)", "np.linspace(v, 1, 3)", "np.linspace(x, y, 1)", "np.linspace(x, y, 3, False)"),
    *("m[::-1, [2, 0]]", "m[None, ..., 1:]", "v[np.array([True, False, True])]", "m.flat[4]", "v.tolist()[1] * 100"),
    *("v[:1].item() * 100", "v.item(1)", "v.real", "v.clip(0)", "v.round(1)", "v.cumsum()", "v.repeat(2)"),
    *expand_templates(["store({}, v)", "store({}, x)", "accumulate({}, v)"], "int bool np.int8 np.uint8 float"),
]
SPECIAL = [
    *expand_templates(
        ["sp.{}(v)"],
        "expit gammaln psi erf erfc log_ndtr ndtri log1p expm1 softplus log_expit logit ndtr gamma softmax log_softmax",
    ),
    *expand_templates(["sp.{}(m, v)"], "gammainc gammaincc"),
    *expand_templates(["sp.{}(np.clip(m, -9, 9), v)"], "xlogy xlog1py"),
    *expand_templates(["sp.{}(m + 0.1, v + 0.17)"], "beta betaln"),  # away from the poles
    *("sp.betainc(v, w, x)", "sp.softmax(m, 1)", "sp.logsumexp(m)", "sp.logsumexp(m, 1, keepdims=True)"),
    *("sp.logsumexp(v, b=w)", "sp.logsumexp(v, b=[2, -1, 0.5])", "sp.logsumexp(m, 1, [1, 0, 2])"),
]
STATS = [
    *expand_templates(
        ["st.norm.{}(v)", "st.norm.{}(m, v, x)", "st.logistic.{}(v, scale=2)", "st.logistic.{}(m, loc=v, scale=x)"],
        "cdf sf logcdf logsf pdf logpdf",
    ),
    *("st.norm(1, 2).cdf(v)", "st.norm().logsf(x)", "st.norm(1, scale=-2).sf(v)", "st.logistic(scale=0.5).logpdf(v)"),
    *("st.norm.cdf(x, 1, 0)", "st.norm.cdf(0, x)", "st.norm(x, 2).cdf(v)", "st.t(3).cdf(v)", "st.norm(1, 2).ppf(v)"),
]
LINEAR_ALGEBRA = [
    *expand_templates(
        ["{}(s + 20 * np.eye(3))"], "np.linalg.cholesky np.linalg.inv np.linalg.det sl.cholesky sl.inv sl.det"
    ),
    *expand_templates(["{}(s + 20 * np.eye(3), v)"], "np.linalg.solve sl.solve sl.solve_triangular"),
    *expand_templates(
        ["sl.solve_triangular(s + 20 * np.eye(3), v, {})"], "1 'T',True 0,True,True lower=True unit_diagonal=True"
    ),
    *("np.linalg.slogdet(s + 20 * np.eye(3))[1]", "np.linalg.slogdet(s + 20 * np.eye(3)).logabsdet"),
    *("sl.cholesky(s + 20 * np.eye(3), True)", "sl.cho_solve(sl.cho_factor(s + 20 * np.eye(3), lower=True), v)"),
    "np.triu(sl.cho_factor(s + 20 * np.eye(3))[0])",
]
FORMULAS = [*ELEMENTWISE, *SCALAR, *REDUCTIONS, *PRODUCTS, *REARRANGEMENTS, *SPECIAL, *STATS, *LINEAR_ALGEBRA]
DECLINED = {
    *("x & 3", "x | 3", "x ^ 3", "x << 2", "max(m)", "sorted(v)[0]", "divmod(x, 3)[1]", "math.prod(v, start=2)"),
    *("np.sum(m, 0, float)", "np.average(m, 0)", "np.trace(s, 1)", "np.sort(m, None)", "np.linalg.norm(v,1)"),
    *("np.searchsorted([2, 0, 1, -3], v)", "np.inner(s[None], s[None])", "np.size(m, 1)", "v.item(1)"),
    *("np.interp(v, [0, 0, 2], [3, 1, 4])", "np.interp(x, [1], [2])", "np.interp(v, [0, 1], [1, 2], 7)"),
    *("m.reshape(3, 2, order='F')", "np.diff(v, n=0, prepend=x)", "np.linspace(x, y, 3, False)"),
    *("accumulate(np.int8, v)", "accumulate(np.uint8, v)", "np.linalg.slogdet(s + 20 * np.eye(3)).logabsdet"),
    *expand_templates(["v.astype({})", "np.array(v, {})"], "np.int8 np.float32"),
    *expand_templates(["sl.solve_triangular(s + 20 * np.eye(3), v, {})"], "0,True,True unit_diagonal=True"),
    *("st.norm(x, 2).cdf(v)", "st.t(3).cdf(v)", "st.norm(1, 2).ppf(v)"),
    # The real functions raise on these.
    *expand_templates(["np.{}(e)"], "max min argmax argmin"),
    *expand_templates(["np.{}(x)"], "matrix_transpose flipud fliplr diag diagonal tril triu diff"),
    *expand_templates(["np.{}(v)"], "matrix_transpose fliplr diagonal"),
}
"""The formulas that have no expression for any dtype. All others must have one for some dtype."""
FINITE_ONLY = {
    # The result is undefined, or depends on the BLAS library.
    *("v.astype(np.int32)", "np.array(v, np.int32)", "np.dot(x, v)"),
    # The rule and the function differ on an infinite argument, where one gives NaN or the opposite infinity.
    *("math.lgamma(x)", "sp.softmax(v)", "sp.softmax(m, 1)", "sp.logsumexp(v, b=w)", "sp.logsumexp(m, 1, [1, 0, 2])"),
    *expand_templates(["sp.{}(m + 0.1, v + 0.17)"], "beta betaln"),
}
