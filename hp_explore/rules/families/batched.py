"""Linear algebra and signals: unsharded matrices, in a batch that may be split."""

import torch

from hp_explore.graph.program import Operand
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import broadcast, is_tensor, letters
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule

_BECAUSE = "each matrix of the batch is treated on its own"


def _batched(call: Bound, cores: dict[Operand, int]) -> Rule:
    """`cores` says how many last dimensions of each operand belong to one problem."""
    leading = {each: each.shape[: max(each.ndim - core, 0)] for each, core in cores.items()}
    shape = tuple(torch.broadcast_shapes(*leading.values()))
    if any(result.shape[: len(shape)] != shape for result in call.op.results):
        raise NoRule("a result without the batch")
    batch = letters(len(shape))
    operands = {
        each: [*broadcast(own, shape, batch), *(f"m{n}" for n in range(each.ndim - len(own)))]
        for each, own in leading.items()
    }
    results: list[list[Dim]] = [[*batch, *[None] * (r.ndim - len(batch))] for r in call.op.results]
    made = call.rule(operands, *results, because=_BECAUSE)
    return made.whole(["m0", "m1"], "the result depends on the entire matrix")


@rule(
    """cholesky cholesky_inverse det logdet slogdet inverse pinverse matrix_exp matrix_power qr svd
    geqrf lu _lu_with_info linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det linalg_eig
    linalg_eigh linalg_eigvals linalg_eigvalsh linalg_inv linalg_inv_ex linalg_ldl_factor
    linalg_ldl_factor_ex linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_matrix_exp
    linalg_matrix_power linalg_matrix_rank linalg_pinv linalg_qr linalg_slogdet linalg_svd
    linalg_svdvals istft"""
)
def of_matrices(call: Bound) -> Rule:
    """The batch may be split; a matrix may not."""
    tolerances = [call.get(name) for name in ("atol", "rtol", "tol", "rcond")]
    return _batched(call, dict.fromkeys(filter(is_tensor, tolerances), 0) | {call.first: 2})


@rule(
    """cholesky_solve triangular_solve lu_solve lu_unpack orgqr ormqr linalg_householder_product
    linalg_ldl_solve linalg_lu_solve linalg_solve linalg_solve_ex linalg_solve_triangular"""
)
def solving(call: Bound) -> Rule:
    """The batch may be split, with broadcasting, and a partial sum passes the right-hand side."""
    vectors = [call.get(name) for name in ("pivots", "LU_pivots", "tau")]
    vectors += [call.input2] if call.op.name in ("orgqr", "ormqr") else []
    cores = {each: 1 if each in vectors else 2 for each in call.op.operands}
    if call.op.name in ("linalg_solve", "linalg_solve_ex"):
        matrix, right = call.A, call.B
        if right.shape == matrix.shape[:-1]:
            cores[right] = 1
        elif right.ndim == matrix.ndim - 1 > 1:
            raise NoRule("torch might take a shard of it for a batch of vectors")
    made = _batched(call, cores)
    right_side = call.first if call.op.name in ("cholesky_solve", "lu_solve") else call.get("B")
    return made.linear(right_side) if len(call.op.results) == 1 else made


@rule("linalg_vander stft")
def of_vectors(call: Bound) -> Rule:
    """The batch may be split; a vector may not."""
    return _batched(call, {call.first: 1})


@rule("cdist")
def distances(call: Bound) -> Rule:
    """The batch may be split; the sets of points may not, as their size picks torch's method."""
    return _batched(call, dict.fromkeys(call.op.operands, 2))
