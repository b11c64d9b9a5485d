"""What each parallel style of transformers does to a module's weights, input and output."""

import math
from dataclasses import dataclass
from typing import Any

from hp_explore.capture.hub.load import is_hub_model
from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.layout import Axis, Blocks, Layout, Mesh, Split

# A placement on the tensor axis is the dimension that is sharded, or one of these.
REPLICATED, PARTIAL = "replicated", "partial"
Placement = int | str


@dataclass(frozen=True, slots=True)
class Style:
    """The placements of a module's weight, input and output. None leaves one as it is."""

    weight: int | None = None  # The dimension that is sharded.
    splits_vectors: bool = True
    takes: Placement | None = None
    makes: Placement | None = None
    gives: Placement | None = None
    packed: bool = False  # Two fused halves, each of them sharded.
    by_heads: bool = False  # Entire heads only, replicated if there are more ranks.

    def split(self, axis: Axis, heads: int) -> Split:
        if self.by_heads:
            parts = math.gcd(heads, axis.size)
            return (axis.cut(parts)[0],) if parts > 1 else ()
        return (Blocks(2), axis) if self.packed else (axis,)

    def parameter(self, mesh: Mesh, split: Split, ndim: int) -> Layout:
        if self.weight is None or not ndim or (ndim == 1 and not self.splits_vectors):
            return placed(mesh, REPLICATED, split, ndim)
        # transformers shards a packed vector with no regard to its halves.
        return placed(mesh, self.weight, split[-1:] if ndim == 1 else split, ndim)


_GATHERED = Style(-2, takes=REPLICATED, makes=-1, gives=REPLICATED)
_SPLITTING = Style(-1, False, takes=REPLICATED, makes=PARTIAL, gives=REPLICATED)

# Of two that do the same, an export writes the first.
STYLES = {
    "replicate": Style(),
    "colwise": Style(-2, takes=REPLICATED, makes=-1, gives=-1),
    "rowwise": Style(-1, False, takes=-1, makes=PARTIAL, gives=REPLICATED),
    "colwise_gather_output": _GATHERED,
    "colwise_rep": _GATHERED,
    "rowwise_split_input": _SPLITTING,
    "rowwise_rep": _SPLITTING,
    "unit_colwise": Style(-2, takes=REPLICATED, makes=-1, gives=-1, by_heads=True),
    "unit_rowwise": Style(-1, False, takes=-1, makes=PARTIAL, gives=REPLICATED, by_heads=True),
    "packed_colwise": Style(-2, takes=REPLICATED, makes=-1, gives=-1, packed=True),
    "packed_rowwise": Style(-1, False, packed=True),
    "embedding_rowwise": Style(0, takes=REPLICATED, makes=PARTIAL, gives=REPLICATED),
    "embedding_colwise": Style(1, takes=REPLICATED, makes=-1, gives=REPLICATED),
    "sequence_parallel": Style(takes=1, makes=1, gives=1),
    "all_reduce": Style(makes=PARTIAL, gives=REPLICATED),
    "moe_tp_experts": Style(takes=REPLICATED, makes=PARTIAL, gives=REPLICATED),
    # These change only the backward pass, or how the module sees its weights.
    "replicated_with_grad_allreduce": Style(),
    "mla_kv_a_proj": Style(),
    "local_params": Style(),
}


def placed(mesh: Mesh, place: Placement, split: Split, ndim: int) -> Layout:
    replicated = Layout.replicated(mesh, ndim)
    if place == PARTIAL:
        return replicated.with_partials((term, "sum") for term in split if isinstance(term, Axis))
    return replicated.with_dim(place % ndim, split) if isinstance(place, int) else replicated


def heads_in(model: Any, style: Style, shape: tuple[int, ...]) -> int:
    """How many attention heads lie along the dimension of a weight that `style` shards."""
    if not style.by_heads or style.weight is None:
        return 0
    config = model.config.get_text_config()
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return shape[style.weight] // width


def transformers_model(program: Program) -> Any:
    if not is_hub_model(program.root.callee):
        raise PlanError(f"A tp_plan is for a transformers model, and {program.name} is not one.")
    return program.root.callee


def installed_styles() -> list[str]:
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    return list(ALL_PARALLEL_STYLES)


def rule_key(name: str) -> str:
    """The one key by which a tp_plan can name this module or parameter."""
    from transformers.distributed.tensor_parallel import replace_layer_number_by_wildcard

    return replace_layer_number_by_wildcard(name)
