"""Example inputs for a Hugging Face model, from its config and the signature of its `forward`."""

import inspect
import math
import numbers
from typing import Any

import torch

from hp_explore.capture.calls.trial_call import MOST_REAL_ELEMENTS
from hp_explore.errors import TraceError

BATCH, TOKENS = 8, 128
MOST_TOKENS = MOST_REAL_ELEMENTS  # In one batch.
_IMAGE_SIDE = 224
_SAMPLES = 16_000  # A second of speech.


def check_sizes(batch: Any, tokens: Any) -> None:
    for name, size in (("batch", batch), ("tokens", tokens)):
        is_integer = isinstance(size, numbers.Integral) and not isinstance(size, bool)
        if size is not None and not (is_integer and size > 0):
            raise TraceError(f"{name} must be a whole number from 1 up, not {size!r:.40}.")
    if int(batch or 1) * int(tokens or 1) > MOST_TOKENS:
        raise TraceError(
            f"batch={batch or 1:,} and tokens={tokens or 1:,} pass the limit of {MOST_TOKENS:,} "
            "tokens in one batch. Trace a smaller batch."
        )


def example_inputs(
    model: Any, batch: int | None = None, tokens: int | None = None
) -> dict[str, Any]:
    """Keyword arguments for one forward pass without a cache. They are the same every time."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    text = config.get_text_config()
    names = _input_names(model, accepted)
    if tokens is not None and not any(name.endswith("input_ids") for name in names):
        raise TraceError(
            f"{type(model).__name__} takes {names[0]}, whose size its config sets. "
            "Leave tokens= out."
        )
    positions = getattr(text, "max_position_embeddings", None)
    check_sizes(batch, tokens)
    batch = int(batch or BATCH)
    tokens = int(tokens or (min(TOKENS, positions) if positions and positions > 0 else TOKENS))
    check_sizes(batch, tokens)
    generator = torch.Generator().manual_seed(0)
    inputs: dict[str, Any] = {}
    for name in names:
        if name.endswith("input_ids"):
            inputs[name] = _token_ids(config, (batch, tokens), generator)
            continue
        shape = (batch, *_sample_shape(model, name))
        if math.prod(shape) > MOST_REAL_ELEMENTS:
            inputs[name] = torch.empty(shape, dtype=model.dtype, device="meta")
        else:
            inputs[name] = torch.randn(shape, generator=generator, device="cpu").to(model.dtype)
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    for name in names:
        if model.device.type != "meta" and not inputs[name].is_meta:
            inputs[name] = inputs[name].to(model.device)
    return inputs


def _input_names(model: Any, accepted: Any) -> list[str]:
    names = [model.main_input_name]
    if "pixel_values" in accepted and "input_ids" in accepted and not model.can_generate():
        names = ["input_ids", "pixel_values"]  # Two towers, whose outputs are compared.
    if "decoder_input_ids" in accepted:
        names.append("decoder_input_ids")
    return names


def _token_ids(config: Any, shape: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
    """Random ids without special tokens: models look for padding and for image placeholders."""
    text = config.get_text_config()
    special = {
        token
        for name, token in (config.to_dict() | text.to_dict()).items()
        if name.endswith(("_token_id", "_token_index")) and isinstance(token, int)
    }
    size = getattr(text, "vocab_size", None) or 2
    ids = torch.randint(size, shape, generator=generator, device="cpu")
    ordinary = next((token for token in range(size) if token not in special), 0)
    return ids.masked_fill_(torch.isin(ids, ids.new_tensor(sorted(special))), ordinary)


def _sample_shape(model: Any, name: str) -> tuple[int, ...]:
    config = model.config
    if name == "pixel_values":
        parts = (getattr(config, part, None) for part in ("vision_config", "encoder"))
        vision = next(filter(None, parts), config)
        side = getattr(vision, "image_size", None) or _IMAGE_SIDE
        sides = (side, side) if isinstance(side, int) else tuple(side)
        frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
        return (*frames, getattr(vision, "num_channels", 3), *sides)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return config.num_mel_bins, 2 * getattr(config, "max_source_positions", TOKENS)
    if name == "input_values" and not hasattr(config, "num_mel_bins"):
        return (_SAMPLES,)
    raise TraceError(
        f"{type(model).__name__} takes {name}, whose shape its config does not tell. "
        f"Pass it yourself: trace(model, (), {{{name!r}: tensor}})."
    )
