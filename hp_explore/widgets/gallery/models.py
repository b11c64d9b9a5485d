"""The gallery's models: well-known ones by their published sizes, and any Hugging Face id."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hp_explore.capture import trace
from hp_explore.capture.hub.load import load_model
from hp_explore.errors import TraceError
from hp_explore.graph.program import Program
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.plan.precision import PRECISIONS
from hp_explore.widgets.gallery.diffusion_transformer import DiT

Count = Callable[[int], Any] | None

_DEVICES_IN_A_NODE, _TOKENS = 8, 2048
_WEIGHTS_FOR_A_DEVICE = 1.5e9  # With Adam's state a third of an H100, which leaves room.


@dataclass(frozen=True)
class WellKnown:
    """`settings` are those of a standard plan on `mesh` that fits H100s, at `batch` samples."""

    title: str
    model_class: str
    sizes: Mapping[str, Any]
    batch: int
    tokens: int | None
    mesh: Mesh
    settings: Mapping[str, Any]

    def plan_for(self, program: Program) -> Plan:
        # Imported late: the presets and the estimate would double the time to the first paint.
        from hp_explore.planning.standard.record import AXIS_NAMES, StandardPlan

        roles = {role: name for role, name in AXIS_NAMES.items() if name in self.mesh.shape}
        settings = {**roles, **self.settings, "precision": PRECISIONS["bf16"]}
        return StandardPlan(self.mesh, **settings).plan_for(program)

    def traced(self, count: Count = None) -> Program:
        if self.model_class == "DiT":
            with torch.device("meta"):
                model = DiT(**self.sizes).bfloat16()
            latents = torch.randn(self.batch, 4, 32, 32, generator=torch.Generator()).bfloat16()
            numbers = torch.arange(self.batch) % 1000
            return trace(model, (latents, numbers, numbers.flip(0)), progress=count)
        try:
            import transformers
        except ImportError:
            raise TraceError(
                f"{self.title} needs transformers: pip install transformers."
            ) from None
        config_class = getattr(transformers, self.model_class).config_class
        config = config_class(**self.sizes, dtype="bfloat16", architectures=[self.model_class])
        return trace(config, batch=self.batch, tokens=self.tokens, progress=count)


def _decoder(layers: int, width: int, hidden: int, heads: int, kv_heads: int, **more: Any) -> Any:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **more,
    }


_LLAMA = {"vocab_size": 128256, "max_position_embeddings": 8192, "rope_theta": 500_000.0}
_QWEN = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_VIT = {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096}
_FSDP: dict[str, Any] = {"zero": 3, "recompute": ("layers",)}
_EXPERTS_ON_TP: dict[str, Any] = {"expert": "tp", "sequence": True}

# The sizes that are not given are the defaults of the model's config class.
WELL_KNOWN = (
    WellKnown(
        "GPT-2 small",
        "GPT2LMHeadModel",
        {},
        512,
        1024,
        Mesh(dp=8),
        {"zero": 1, "microbatches": 2},
    ),
    WellKnown(
        "Llama 3 8B",
        "LlamaForCausalLM",
        _decoder(32, 4096, 14336, 32, 8, **_LLAMA),
        128,
        8192,
        Mesh(dp=4, tp=2),
        {"sequence": True, "zero": 1, "microbatches": 32},
    ),
    WellKnown(
        "Llama 3 70B",
        "LlamaForCausalLM",
        _decoder(80, 8192, 28672, 64, 8, **_LLAMA),
        512,
        8192,
        Mesh(dp=128, tp=2),
        {"sequence": True, **_FSDP},
    ),
    WellKnown(
        "Llama 3 405B",
        "LlamaForCausalLM",
        _decoder(126, 16384, 53248, 128, 8, **_LLAMA),
        2048,
        8192,
        Mesh(pp=16, dp=128, tp=4),
        {
            "sequence": True,
            "zero": 1,
            "microbatches": 16,
            "schedule": "zero_bubble",
            "virtual_stages": 4,
            "recompute": ("layers",),
        },
    ),
    WellKnown(
        "Qwen3 32B",
        "Qwen3ForCausalLM",
        _decoder(64, 5120, 25600, 64, 8, **_QWEN),
        512,
        4096,
        Mesh(dp=64),
        {"microbatches": 2, **_FSDP},
    ),
    WellKnown(
        "Qwen3 30B-A3B",
        "Qwen3MoeForCausalLM",
        _decoder(48, 2048, 6144, 32, 4, **_QWEN, **_EXPERTS, norm_topk_prob=True),
        512,
        4096,
        Mesh(dp=16, tp=4),
        {**_EXPERTS_ON_TP, "zero": 2, "microbatches": 2, "recompute": ("layers",)},
    ),
    WellKnown(
        "Mixtral 8x7B",
        "MixtralForCausalLM",
        {},
        512,
        4096,
        Mesh(pp=4, dp=4, tp=4),
        {**_EXPERTS_ON_TP, "zero": 1, "microbatches": 64},
    ),
    WellKnown(
        "gpt-oss 120B",
        "GptOssForCausalLM",
        {},
        1024,
        4096,
        Mesh(dp=32, tp=8),
        {**_EXPERTS_ON_TP, **_FSDP},
    ),
    WellKnown(
        "DeepSeek-V3 671B",
        "DeepseekV3ForCausalLM",
        {},
        8192,
        4096,
        Mesh(dp=128, tp=16),
        {**_EXPERTS_ON_TP, **_FSDP},
    ),
    WellKnown(
        "ViT Large",
        "ViTForImageClassification",
        _VIT | {"num_attention_heads": 16, "num_labels": 1000},
        1024,
        None,
        Mesh(dp=8),
        {"zero": 2},
    ),
    WellKnown(
        "DiT XL",
        "DiT",
        {"layers": 28, "width": 1152, "heads": 16, "patches": 256},
        256,
        None,
        Mesh(dp=8),
        {"zero": 3},
    ),
)


def well_known(title: Any) -> WellKnown | None:
    """The model of this title. Each has a space, so none is a Hugging Face id."""
    wanted = title.strip().lower() if isinstance(title, str) else None
    return next((each for each in WELL_KNOWN if each.title.lower() == wanted), None)


def traced_by_id(name: str, count: Count = None) -> tuple[Program, int]:
    """Trace a Hugging Face model at a batch for as many devices as its weights call for."""
    model: Any = load_model(name)
    needed = sum(weight.numel() for weight in model.parameters()) / _WEIGHTS_FOR_A_DEVICE
    devices = max(_DEVICES_IN_A_NODE, 1 << int(needed).bit_length())
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    tokens = min(positions, _TOKENS) if positions > 0 else _TOKENS
    is_text = model.main_input_name == "input_ids"
    program = trace(model, batch=8 * devices, tokens=tokens if is_text else None, progress=count)
    program.origin, program.from_config = name, True
    return program, devices
