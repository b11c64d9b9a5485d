"""What each exported file defines for itself, from its plan. None of this is copied."""

from collections.abc import Callable
from typing import Any

import torch

INPUT_SPLITS: dict[str, tuple[str, ...]] = {}  # How each dimension of an input is sharded.
BATCH_DIMS: dict[str, int] = {}
BATCH_SPLIT = "_"
DEFAULTS: dict[str, Any] = {}  # The traced arguments that are no tensors.
# By its path in the result: an output's splits, and the reduction that is pending on each axis.
OUTPUT_SPLITS: dict[tuple[Any, ...], tuple[tuple[str, ...], dict[str, str]]] = {}
PAD_TO: tuple[int, ...] = ()  # For rows and then tokens: a multiple, and the fewest.
DROPS_FULL_MASK = False  # Attention is faster without a mask that hides nothing.
MICROBATCHES = 1
SCHEDULE = ""  # A class of torch.distributed.pipelining.
PIPELINE_AXIS = ""
VOCABULARY_AXES: tuple[str, ...] = ()
MASTER_DTYPE: torch.dtype | None = None  # What `sharded_optimizer` widens 16-bit weights to.
# For each term of the model's loss: what it is a mean over in these rows, or None for a sum.
loss_counts: Callable[[dict[str, Any]], list[Any]] | None = None
