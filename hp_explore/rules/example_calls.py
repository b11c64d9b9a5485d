"""The arguments of each operator's example call. One that is not listed takes one matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Made:
    """A tensor that is still to be made, from numbers between 0 and 1."""

    shape: tuple[int, ...]
    finish: Callable[[torch.Tensor], torch.Tensor]

    def tensor(self, generator: torch.Generator) -> torch.Tensor:
        return self.finish(torch.rand(self.shape, generator=generator))


def real(*shape: int, low: float = -2, high: float = 2) -> Made:
    return Made(shape, lambda unit: low + (high - low) * unit)


def unit(*shape: int) -> Made:
    return real(*shape, low=0.05, high=0.95)


def ints(*shape: int, below: int = 8, start: int = 0) -> Made:
    return Made(shape, lambda unit: (unit * (below - start)).long() + start)


def order(*shape: int) -> Made:
    return Made(shape, torch.argsort)


def mask(*shape: int) -> Made:
    return Made(shape, lambda unit: unit > 0.5)


def call(*args: Any, **kwargs: Any) -> Arguments:
    return args, kwargs


X, P, ROW, BATCH, SQUARES = real(8, 16), unit(8, 16), real(16), real(4, 8, 16), real(8, 4, 4)
COMPLEX = Made((8, 16, 2), torch.view_as_complex)
DEFINITE = Made((8, 4, 4), lambda unit: unit @ unit.mT + torch.eye(4))
TRIANGLE = Made((8, 4, 4), lambda unit: unit.tril() + torch.eye(4))
PIVOTS = Made((8, 4), lambda unit: torch.arange(1, 5, dtype=torch.int32).repeat(8, 1))
OFFSETS = Made((2,), lambda unit: torch.tensor([4, 8], dtype=torch.int32))
SIGNS = Made((8,), lambda unit: (unit - 0.5).sign())
SIGNAL = {n: real(4, 8, *[4] * n) for n in (1, 2, 3)}
IMAGE, CHANNELS, HEADS, STATE = SIGNAL[2], real(8), real(2, 4, 8, 4), real(8, 4)
STATISTICS = (CHANNELS, unit(8))
ONE_MATRIX = call(X)


def _cell(gates: int) -> list[Made]:
    return [real(4 * gates, 16), real(4 * gates, 4), real(4 * gates), real(4 * gates)]


def _recurrent(gates: int, state: Any) -> Arguments:
    # In training, since cuDNN has no backward pass otherwise.
    return call(real(3, 8, 16), state, _cell(gates), True, 1, 0.0, True, False, False)


_TABLE: dict[str, Arguments] = {
    # Element by element.
    """add sub subtract rsub mul multiply div divide true_divide atan2 arctan2 complex copysign eq
    ne not_equal ge gt le lt greater greater_equal less less_equal floor_divide fmax fmin fmod
    remainder heaviside hypot isclose logaddexp logaddexp2 maximum minimum nextafter type_as
    view_as reshape_as copy mse_loss l1_loss smooth_l1_loss huber_loss cosine_similarity
    pairwise_distance linalg_vecdot inner dist isin gelu_backward silu_backward sigmoid_backward
    tanh_backward""": call(X, X),
    """pow float_power igamma igammac polar xlogy normal special_gammainc special_gammaincc
    special_xlog1py special_xlogy binary_cross_entropy binary_cross_entropy_with_logits kl_div
    poisson_nll_loss soft_margin_loss hinge_embedding_loss multilabel_soft_margin_loss""": call(
        P, P
    ),
    """acos arccos asin arcsin atanh arctanh erfinv log log10 log1p log2 logit rsqrt sqrt bernoulli
    poisson special_bessel_y0 special_bessel_y1 special_entr special_erfinv special_log1p
    special_logit special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri byte
    special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1""": call(P),
    "acosh arccosh": call(real(8, 16, low=1.5, high=3)),
    "special_zeta": call(real(8, 16, low=1.5, high=3), P),
    """bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd
    lcm""": call(ints(8, 16), ints(8, 16)),
    "bitwise_not": call(ints(8, 16)),
    "rlshift rrshift": call(ints(8, 16), 2),
    "logical_and logical_or logical_xor": call(mask(8, 16), mask(8, 16)),
    "logical_not any all": call(mask(8, 16)),
    "ldexp": call(X, ints(8, 16)),
    """rdiv rfloordiv rmod rpow fill full_like clamp_min clamp_max special_chebyshev_polynomial_t
    special_chebyshev_polynomial_u special_chebyshev_polynomial_v special_chebyshev_polynomial_w
    special_hermite_polynomial_h special_hermite_polynomial_he special_laguerre_polynomial_l
    special_legendre_polynomial_p special_shifted_chebyshev_polynomial_t
    special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v
    special_shifted_chebyshev_polynomial_w""": call(P, 2),
    "mvlgamma special_multigammaln": call(P, 1),
    "polygamma special_polygamma": call(1, P),
    "clamp clip threshold": call(X, -0.5, 0.5),
    "threshold_backward": call(X, X, 0.0),
    "addcmul addcdiv lerp gaussian_nll_loss": call(X, X, P),
    "triplet_margin_loss triplet_margin_with_distance_loss margin_ranking_loss": call(X, X, X),
    "broadcast_tensors": call(X, ROW),
    "imag real view_as_real view_as_real_copy": call(COMPLEX),
    "to type": call(X, torch.float64),
    "where": call(mask(8, 16), X, X),
    "masked_fill": call(X, mask(8, 16), 0.0),
    "prelu": call(X, ROW),
    "geometric": call(X, 0.5),
    "random randint_like": call(X, 10),
    "binomial": call(Made((8, 16), lambda unit: (unit * 9).round()), P),
    "native_dropout feature_dropout": call(X, 0.5, True),
    "native_dropout_backward": call(X, mask(8, 16), 2.0),
    "alpha_dropout rrelu": call(X, training=True),
    "feature_alpha_dropout": call(IMAGE, training=True),
    "fake_quantize_per_tensor_affine": call(X, 0.1, 0, -8, 7),
    # Along a dimension, and reductions.
    """argsort sort cummax cummin cumsum cumprod logcumsumexp softmax log_softmax softmin
    special_softmax special_log_softmax _safe_softmax gradient sum nansum prod amax amin mean
    nanmean max min argmax argmin var std var_mean std_mean logsumexp special_logsumexp median
    nanmedian aminmax count_nonzero norm linalg_norm linalg_vector_norm""": call(X, dim=-1),
    "_softmax _log_softmax": call(X, -1, False),
    "_softmax_backward_data _log_softmax_backward_data": call(X, P, -1, torch.float32),
    "topk kthvalue": call(X, 4),
    "quantile nanquantile": call(X, 0.25, dim=-1),
    "renorm": call(X, 2, 0, 1.0),
    "flip": call(X, (1,)),
    "roll": call(X, 2, 1),
    "fft_fftshift fft_ifftshift": call(X, dim=(1,)),
    """fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_hfft2 fft_ihfft2 fft_fftn fft_ifftn fft_rfftn
    fft_irfftn fft_hfftn fft_ihfftn""": call(BATCH, dim=(1, 2)),
    "pad constant_pad_nd": call(X, (1, 2)),
    "cross linalg_cross": call(real(8, 3), real(8, 3), dim=1),
    "unfold unfold_copy": call(X, 1, 4, 2),
    "sum_to_size": call(X, (8, 1)),
    "histc": call(X, 8, -2, 2),
    "bincount": call(ints(16)),
    # Products.
    "matmul linalg_matmul mm": call(X, real(16, 32)),
    "rmatmul": call(real(16, 32), X),
    "bmm": call(BATCH, real(4, 16, 8)),
    "mv": call(X, ROW),
    "dot vdot outer ger meshgrid cartesian_prod": call(ROW, ROW),
    "addmm": call(real(32), X, real(16, 32)),
    "addmv": call(CHANNELS, X, ROW),
    "addr": call(X, CHANNELS, ROW),
    "baddbmm addbmm": call(CHANNELS, BATCH, real(4, 16, 8)),
    "linear": call(X, real(32, 16), real(32)),
    "bilinear": call(X, STATE, real(8, 16, 4), CHANNELS),
    "tensordot": call(BATCH, real(8, 16, 4)),
    "einsum": call("bik,bjk->bij", BATCH, BATCH),
    "kron block_diag": call(STATE, real(2, 4)),
    "linalg_multi_dot": call([X, real(16, 4), real(4, 8)]),
    "chain_matmul": call(X, real(16, 4), real(4, 8)),
    "_grouped_mm grouped_mm": call(X, real(2, 16, 16), offs=OFFSETS),
    "scaled_dot_product_attention": call(HEADS, HEADS, HEADS, is_causal=True),
    "multi_head_attention_forward": call(
        *(BATCH, BATCH, BATCH, 16, 4, real(48, 16), real(48), None, None, False, 0.0),
        *(real(16, 16), ROW),
    ),
    **{f"rnn_{kind}_cell": call(X, STATE, *_cell(1)) for kind in ("relu", "tanh")},
    "gru_cell": call(X, STATE, *_cell(3)),
    "lstm_cell": call(X, [STATE, STATE], *_cell(4)),
    "rnn_relu rnn_tanh": _recurrent(1, real(1, 8, 4)),
    "gru": _recurrent(3, real(1, 8, 4)),
    "lstm": _recurrent(4, [real(1, 8, 4)] * 2),
    # Shapes.
    "view reshape view_copy _unsafe_view": call(X, (8, 4, 4)),
    "flatten adjoint mT mH dropout1d rot90 linalg_matrix_norm": call(BATCH),
    "unflatten": call(X, 1, (4, 4)),
    "unsqueeze unsqueeze_copy": call(X, 1),
    "squeeze squeeze_copy": call(real(8, 1, 16)),
    "expand expand_copy broadcast_to": call(X, (4, 8, 16)),
    "expand_as": call(X, BATCH),
    "repeat tile": call(X, (1, 2)),
    "repeat_interleave": call(X, 2, dim=1),
    "view_as_complex view_as_complex_copy": call(real(8, 16, 2)),
    "permute permute_copy": call(BATCH, (2, 0, 1)),
    "transpose transpose_copy swapaxes swapdims movedim moveaxis": call(BATCH, 0, 2),
    "diagonal diagonal_copy": call(SQUARES, 0, 1, 2),
    "diagonal_scatter": call(SQUARES, STATE, 0, 1, 2),
    "diag diagflat": call(CHANNELS),
    "cat concat concatenate stack hstack vstack row_stack dstack column_stack": call([X, X]),
    "split split_copy unsafe_split": call(X, 8, dim=1),
    "split_with_sizes split_with_sizes_copy unsafe_split_with_sizes": call(X, [8, 4, 4], dim=1),
    "chunk unsafe_chunk tensor_split": call(X, 2, dim=1),
    "hsplit vsplit dsplit": call(BATCH, 2),
    "unbind unbind_copy": call(real(3, 16)),
    "select select_copy": call(X, 0, 2),
    "select_scatter": call(X, ROW, 0, 2),
    # Positions.
    "index_each_row": call(X, 2, ints(8, 4)),
    "count_each": call(ints(16), 8),
    "getitem": call(X, (slice(None), slice(0, 8))),
    "setitem": call(X, (slice(None), slice(0, 4)), STATE),
    "index": call(X, [ints(4)]),
    "index_put": call(X, (order(8),), X),
    "narrow narrow_copy slice slice_copy": call(X, 1, 0, 8),
    "slice_scatter": call(X, STATE, 1, 0, 4),
    "embedding embedding_bag": call(ints(4, 8, below=16), real(16, 8)),
    "gather": call(X, 1, ints(8, 4, below=16)),
    "take_along_dim": call(X, ints(8, 4, below=16), 1),
    "index_select": call(X, 0, ints(4)),
    "take": call(X, ints(8, 4, below=128)),
    "scatter scatter_add": call(X, 1, order(8, 4), STATE),
    "scatter_reduce": call(X, 1, ints(8, 4), STATE, "amax"),
    "index_add index_copy": call(X, 1, order(4), STATE),
    "index_reduce": call(X, 1, ints(4), STATE, "amax"),
    "index_fill": call(X, 1, ints(4), 0.0),
    "put": call(X, order(8), CHANNELS),
    "masked_select": call(X, mask(8, 16)),
    "masked_scatter": call(X, mask(8, 16), X),
    "nonzero argwhere unique unique_consecutive": call(ints(8, 4, below=3)),
    "one_hot": call(ints(8, 4), 8),
    "unravel_index": call(ints(8, 4), (2, 4)),
    "bucketize": call(X, Made((4,), torch.msort)),
    "searchsorted": call(Made((4,), torch.msort), X),
    "multinomial": call(P, 4),
    # Images and signals.
    **{f"conv{n}d conv_transpose{n}d": call(x, real(8, 8, *[2] * n)) for n, x in SIGNAL.items()},
    "convolution": call(IMAGE, real(8, 8, 2, 2), None, [1], [0], [1], False, [0], 1),
    **{
        f"avg_pool{n}d adaptive_avg_pool{n}d max_pool{n}d "
        f"max_pool{n}d_with_indices adaptive_max_pool{n}d adaptive_max_pool{n}d_with_indices "
        f"upsample_nearest{n}d _upsample_nearest_exact{n}d": call(x, [2] * n)
        for n, x in SIGNAL.items()
    },
    **{f"reflection_pad{n}d replication_pad{n}d": call(x, [1, 1] * n) for n, x in SIGNAL.items()},
    **{f"lp_pool{n}d": call(x, 2, 2) for n, x in SIGNAL.items()},
    **{
        f"max_unpool{n}d": call(real(4, 8, *[1] * n), ints(4, 8, *[1] * n, below=2), 2)
        for n in SIGNAL
    },
    **{f"_adaptive_avg_pool{n}d": call(SIGNAL[n], [2] * n) for n in (2, 3)},
    "upsample_linear1d": call(SIGNAL[1], [8], False),
    "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa": call(IMAGE, [8, 8], False),
    "upsample_trilinear3d": call(SIGNAL[3], [2, 2, 2], False),
    "interpolate pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle": call(
        IMAGE, 2
    ),
    "fold": call(real(4, 8, 9), 4, 2),
    "im2col": call(IMAGE, [2, 2], [1, 1], [0, 0], [1, 1]),
    "col2im": call(real(4, 8, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
    "grid_sample": call(IMAGE, unit(4, 4, 4, 2), align_corners=False),
    "grid_sampler grid_sampler_2d": call(IMAGE, unit(4, 4, 4, 2), 0, 0, False),
    "grid_sampler_3d": call(SIGNAL[3], unit(4, 2, 2, 2, 3), 0, 0, False),
    "affine_grid affine_grid_generator": call(real(4, 2, 3), [4, 1, 4, 4], False),
    "dropout2d": call(IMAGE),
    "dropout3d": call(SIGNAL[3]),
    "stft": call(X, 4, window=unit(4), return_complex=True),
    "istft": call(Made((8, 3, 9, 2), torch.view_as_complex), 4, window=unit(4)),
    # Norms and losses.
    "layer_norm": call(BATCH, (16,), ROW, ROW),
    "native_layer_norm": call(BATCH, (16,), ROW, ROW, 1e-5),
    "rms_norm": call(BATCH, (16,), ROW),
    "group_norm": call(IMAGE, 4, CHANNELS, CHANNELS),
    "native_group_norm": call(IMAGE, CHANNELS, CHANNELS, 4, 8, 16, 4, 1e-5),
    "batch_norm": call(IMAGE, *STATISTICS, CHANNELS, CHANNELS, training=True),
    "native_batch_norm _native_batch_norm_legit": call(
        IMAGE, CHANNELS, CHANNELS, *STATISTICS, True, 0.1, 1e-5
    ),
    "_native_batch_norm_legit_no_training": call(IMAGE, CHANNELS, CHANNELS, *STATISTICS, 0.1, 1e-5),
    "instance_norm": call(IMAGE),
    "local_response_norm": call(IMAGE, 2),
    "cross_entropy cross_entropy_loss nll_loss nll_loss_nd multi_margin_loss": call(X, ints(8)),
    "linear_cross_entropy": call(X, real(32, 16), ints(8, below=32)),
    "multilabel_margin_loss": call(X, order(8, 16)),
    "cosine_embedding_loss": call(X, X, SIGNS),
    # Linear algebra.
    """cholesky det logdet slogdet inverse pinverse matrix_exp qr svd geqrf _lu_with_info
    linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det linalg_eig linalg_eigh linalg_eigvals
    linalg_eigvalsh linalg_inv linalg_inv_ex linalg_ldl_factor linalg_ldl_factor_ex linalg_lu
    linalg_lu_factor linalg_lu_factor_ex linalg_matrix_exp linalg_matrix_rank linalg_pinv linalg_qr
    linalg_slogdet linalg_svd linalg_svdvals linalg_diagonal lu""": call(DEFINITE),
    "matrix_power linalg_matrix_power": call(SQUARES, 3),
    "cholesky_inverse": call(TRIANGLE),
    "cholesky_solve triangular_solve": call(SQUARES, TRIANGLE),
    "linalg_solve linalg_solve_ex linalg_lstsq cdist": call(DEFINITE, SQUARES),
    "linalg_solve_triangular": call(TRIANGLE, SQUARES, upper=False),
    "lu_unpack": call(DEFINITE, PIVOTS),
    "lu_solve": call(SQUARES, DEFINITE, PIVOTS),
    "linalg_lu_solve linalg_ldl_solve": call(DEFINITE, PIVOTS, SQUARES),
    "orgqr linalg_householder_product": call(SQUARES, STATE),
    "ormqr": call(SQUARES, STATE, SQUARES),
    "linalg_vander": call(STATE),
    "linalg_tensorinv": call(Made((4, 4), lambda unit: unit + 4 * torch.eye(4)), 1),
    "linalg_tensorsolve": call(Made((4, 4), lambda unit: unit + 4 * torch.eye(4)), real(4)),
    # Factories.
    "zeros ones empty rand randn": call((8, 16)),
    "full": call((8, 16), 2.0),
    "randint": call(10, (8, 16)),
    "new_zeros new_ones new_empty": call(X, (4, 8)),
    "new_full": call(X, (4, 8), 2.0),
    "new_empty_strided": call(X, (4, 8), (8, 1)),
    "new_tensor": call(X, [1.0, 2.0]),
    """arange eye randperm scalar_tensor bartlett_window blackman_window hamming_window hann_window
    kaiser_window fft_fftfreq fft_rfftfreq""": call(8),
    "linspace logspace": call(0, 1, 8),
    "tril_indices triu_indices": call(4, 4),
    "tensor as_tensor asarray": call([1.0, 2.0]),
}
ARGUMENTS = {name: arguments for names, arguments in _TABLE.items() for name in names.split()}
