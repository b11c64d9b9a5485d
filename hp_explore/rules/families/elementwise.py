"""Operators in which each result element comes from the operands' elements at the same place."""

import math
from dataclasses import replace
from typing import Any

from hp_explore.graph.program import Operand
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import broadcast, is_tensor, letters
from hp_explore.rules.families.whole import sized_by_data
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import ADDITIVE, ORDERED, Implementation, Rule


@rule(
    """abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin
    atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor celu complex copysign cos cosh digamma elu eq erfc erfinv float_power floor_divide
    fmax fmin fmod frac frexp gcd ge gelu greater greater_equal gt hardshrink hardsigmoid hardswish
    hardtanh heaviside hypot i0 igamma igammac isclose isfinite isinf isnan isneginf isposinf
    isreal lcm ldexp le leaky_relu less less_equal lgamma log log10 log1p log2 logaddexp
    logaddexp2 logical_and logical_not logical_or logical_xor logit logsigmoid lt mish mvlgamma
    nan_to_num ne nextafter not_equal polar polygamma pow reciprocal remainder rfloordiv rlshift
    rmod round rpow rrshift rsqrt selu sgn sign signbit silu sin sinc softplus softshrink softsign
    sqrt square tan tanhshrink threshold xlogy native_dropout_backward gelu_backward
    silu_backward sigmoid_backward tanh_backward threshold_backward fake_quantize_per_tensor_affine
    special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
    special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v
    special_chebyshev_polynomial_w special_digamma special_entr special_erf special_erfc
    special_erfcx special_erfinv special_exp2 special_expit special_expm1 special_gammainc
    special_gammaincc special_gammaln special_hermite_polynomial_h special_hermite_polynomial_he
    special_i0 special_i0e special_i1 special_i1e special_laguerre_polynomial_l
    special_legendre_polynomial_p special_log1p special_log_ndtr special_logit
    special_modified_bessel_i0 special_modified_bessel_i1 special_modified_bessel_k0
    special_modified_bessel_k1 special_multigammaln special_ndtr special_ndtri special_polygamma
    special_psi special_round special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
    special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
    special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w special_sinc
    special_spherical_bessel_j0 special_xlog1py special_xlogy special_zeta broadcast_tensors"""
)
def elementwise(call: Bound) -> Rule:
    """Element by element, with broadcasting: any dimension may be split."""
    shape = call.result.shape
    if any(result.shape != shape for result in call.op.results):
        raise NoRule("results of several shapes")
    dims = letters(len(shape))
    operands = {each: broadcast(each.shape, shape, dims) for each in call.op.operands}
    because = "each element of the result depends only on the elements at the same place"
    return call.rule(operands, dims, because=because).with_empty_shards()


def _ordered(call: Bound) -> frozenset[str]:
    # An idle rank's neutral integer would overflow.
    return ORDERED if call.result.dtype.is_floating_point else frozenset()


def _is_finite(number: Any) -> bool:
    return isinstance(number, int | float) and math.isfinite(number)


@rule(
    """relu relu6 exp exp2 expm1 sigmoid tanh atan sinh asinh erf floor ceil trunc fix
    clamp clamp_min clamp_max clip"""
)
def increasing(call: Bound) -> Rule:
    """Element by element and never decreasing, so a partial `max` or `min` passes too."""
    return elementwise(call).linear(call.first, reductions=_ordered(call))


@rule("maximum minimum")
def extremum(call: Bound) -> Rule:
    """Element by element; a partial `max` or `min` of one operand passes, or of both if alike."""
    made = elementwise(call)
    made = made.linear(*call.op.operands, reductions=frozenset({call.op.name[:3]}))
    for operand in call.op.operands:
        made = made.linear(operand, reductions=ORDERED)
    return made


@rule("add sub subtract rsub")
def addition(call: Bound) -> Rule:
    """Element by element; a partial sum passes, and a replicated operand is added only once."""
    operands = call.op.operands
    terms = [*call.op.args[:2], *(call.op.kwargs.get(name) for name in ("input", "other"))]
    if sum(map(is_tensor, terms)) != len(operands):
        return elementwise(call)
    if len(operands) == 2:
        return elementwise(call).linear(*operands)
    number = next((term for term in terms if isinstance(term, int | float)), None)
    if not _is_finite(number):
        return elementwise(call)
    increasing = call.op.name == "add" and len(call.op.args) + len(call.op.kwargs) == 2
    passing = (ADDITIVE if number == 0 else frozenset({"avg"})) | (
        _ordered(call) if increasing else set()
    )
    return elementwise(call).linear(*operands, reductions=passing)


@rule("mul multiply")
def multiplication(call: Bound) -> Rule:
    """Element by element; a partial sum passes through one factor at a time."""
    operands = call.op.operands
    if len(operands) == 2:
        return (
            elementwise(call)
            .multilinear(*operands)
            .linear(*operands, reductions=frozenset({"prod"}))
        )
    return _scaled(call)


def _scaled(call: Bound) -> Rule:
    numbers = [a for a in (*call.op.args, *call.op.kwargs.values()) if isinstance(a, int | float)]
    if not all(map(_is_finite, numbers)):
        return elementwise(call)
    ordered = _ordered(call) if numbers and numbers[0] > 0 else frozenset()
    return elementwise(call).linear(*call.op.operands, reductions=ADDITIVE | ordered)


@rule("div divide true_divide rdiv")
def division(call: Bound) -> Rule:
    """Element by element; a partial sum passes through the dividend, unless it rounds."""
    args = call.op.args
    if call.op.kwargs.get("rounding_mode") or len(args) != 2:
        return elementwise(call)
    dividend, divisor = reversed(args) if call.op.name == "rdiv" else args
    if is_tensor(divisor):
        return elementwise(call).linear(dividend)
    return _scaled(call) if divisor != 0 else elementwise(call)


@rule("neg negative deg2rad rad2deg conj conj_physical _conj_physical real imag")
def linear_map(call: Bound) -> Rule:
    """Element by element and linear, so a partial sum passes."""
    return elementwise(call).linear(call.first)


@rule("addcmul addcdiv lerp")
def fused_arithmetic(call: Bound) -> Rule:
    """Element by element; a partial sum passes through the terms that are added."""
    if call.op.name == "lerp":
        return elementwise(call).linear(call.first, call.end)
    made = elementwise(call).linear(call.first, call.tensor1)
    return made.linear(call.first, call.tensor2) if call.op.name == "addcmul" else made


@rule(
    """clone contiguous detach data alias alias_copy detach_copy positive resolve_conj resolve_neg
    to _to_copy type type_as lift_fresh_copy bfloat16 bool byte
    cdouble cfloat chalf char double float half int long short"""
)
def copy_or_cast(call: Bound) -> Rule:
    """Any split stays, and a partial reduction passes unless values are rounded."""
    made, source, target = copied(call, call.first), call.first.dtype, call.result.dtype
    if source.is_floating_point and target.is_floating_point and source.itemsize > target.itemsize:
        # For terms that were made in the narrow dtype, and widened on the way here.
        return made.offering(
            Implementation("rounded_terms", replace(made, rounds_terms=True), frozenset())
        )
    return made


def copied(call: Bound, source: Operand) -> Rule:
    """The rule of a copy of `source`. Other operands only lend their dtype."""
    dims = letters(source.ndim)
    made = call.rule({source: dims}, dims, because="it treats each element on its own")
    others = [operand for operand in call.op.operands if operand != source]
    return made.selects(source).reading_only_shape_of(*others).with_empty_shards()


@rule("copy fill zero")
def overwrite(call: Bound) -> Rule:
    """Overwrites every element, so only the shape of the target matters."""
    target = call.first
    values = [operand for operand in call.op.operands if operand != target]
    return elementwise(call).reading_only_shape_of(target).selects(*values)


@rule("where masked_fill")
def selection(call: Bound) -> Rule:
    """Each element has one of two sources; a partial sum passes if the other is 0 or a tensor."""
    if len(call.op.args) + len(call.op.kwargs) == 1:
        return sized_by_data(call)
    choices = [
        call.first if call.op.name == "masked_fill" else call.input,
        call.get("other", "value"),
    ]
    fill = next((choice for choice in choices if not is_tensor(choice)), None)
    return elementwise(call).selects(*choices, fill=fill)


@rule("dropout native_dropout")
def dropout(call: Bound) -> Rule:
    """Each shard draws its own mask and replicas draw the same, so a partial sum passes."""
    return elementwise(call).linear(call.first)


@rule(
    """alpha_dropout rrelu bernoulli binomial poisson normal uniform cauchy exponential
    geometric log_normal random"""
)
def random_elementwise(call: Bound) -> Rule:
    """Random, element by element: each shard has its own stream and replicas stay equal."""
    if not call.op.operands:
        raise NoRule("a factory")
    overwrites = call.op.mutates == (0,) and call.op.name not in ("alpha_dropout", "rrelu")
    return elementwise(call).reading_only_shape_of(call.first if overwrites else None)


@rule("dropout1d dropout2d dropout3d feature_dropout feature_alpha_dropout")
def channel_dropout(call: Bound) -> Rule:
    """Drops entire channels, so the batch and the channels may be split but not a channel."""
    unbatched = {"dropout1d": 2, "dropout3d": 4}.get(call.op.name) == call.first.ndim
    odd = call.op.name == "dropout3d" and call.first.ndim != 5
    within = letters(call.first.ndim)[1 if unbatched or odd else 2 :]
    return elementwise(call).whole(
        within if call.op.random else (), "one draw decides an entire channel"
    )


@rule("prelu")
def prelu(call: Bound) -> Rule:
    """Element by element, with one slope for each channel."""
    dims = letters(call.first.ndim)
    slopes = [dims[1] if call.weight.numel > 1 else None] * call.weight.ndim
    because = "each element needs only its own channel's slope"
    return call.rule({call.first: dims, call.weight: slopes}, dims, because=because)
