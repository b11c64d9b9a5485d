"""Hugging Face models from an id, a folder or a config, with no weights unless asked for."""

import contextlib
import copy
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hp_explore.capture.calls.trial_call import MOST_REAL_ELEMENTS
from hp_explore.capture.state.snapshot import random_state_kept
from hp_explore.errors import TraceError
from hp_explore.graph.torch_private import own_tensors

MOST_LAYERS = 4096
MOST_CONFIG_BYTES = 50_000_000


def names_a_model(source: Any) -> bool:
    """Whether `load_model` takes `source`."""
    return isinstance(source, str | os.PathLike) or is_config(source)


def is_config(item: Any) -> bool:
    return _is_a(item, "configuration_utils", "PreTrainedConfig")


def is_hub_model(item: Any) -> bool:
    return _is_a(item, "modeling_utils", "PreTrainedModel")


def _is_a(item: Any, module: str, name: str) -> bool:
    """`isinstance` that does not import transformers, which takes seconds."""
    loaded = sys.modules.get(f"transformers.{module}")
    return isinstance(item, getattr(loaded, name, ()))


def load_model(
    source: Any, *, pretrained: bool = False, trust_remote_code: bool = False
) -> nn.Module:
    """The model in eval mode: on the meta device, or with its weights if `pretrained`."""
    trusted = trust_remote_code is True
    if is_config(source):
        if pretrained:
            raise TraceError("A config has no weights. Give the model's id or folder instead.")
        label, config = type(source).__name__, copy.deepcopy(source)
    else:
        label = _located(source)
        config = _read_config(label, trusted)
    layers = getattr(config.get_text_config(), "num_hidden_layers", 0)
    if isinstance(layers, int) and layers > MOST_LAYERS:
        raise TraceError(f"{label} has {layers:,} layers, and the limit is {MOST_LAYERS:,}.")
    with _explained(f"Cannot build {label}"), random_state_kept():
        model_class, options = _class_for(config, trusted)
        if not pretrained:
            return build_on_meta(model_class, config, **options).eval()
        folder = os.path.dirname(label) or "." if os.path.isfile(label) else label
        return model_class.from_pretrained(folder, config=config, **options).eval()


def build_on_meta(model_class: Any, config: Any, **options: Any) -> Any:
    """Build a model with its weights on meta. Buffers are real: masks are made from them."""
    build = getattr(model_class, "from_config", None) or model_class._from_config
    with torch.device("meta"):
        model = build(config, **options)
    for module in model.modules():
        buffers = own_tensors(module)[1]
        for name, buffer in buffers.items():
            if buffer is not None and buffer.is_meta and buffer.numel() <= MOST_REAL_ELEMENTS:
                buffers[name] = torch.zeros_like(buffer, device="cpu")
    model.initialize_weights()  # As `from_pretrained` does for buffers that are not saved.
    return model


def _located(source: str | os.PathLike[str]) -> str:
    """An existing path, or else an id that is worth asking the hub for."""
    text = os.path.expanduser(os.fspath(source).strip())
    if os.path.isdir(text) and not Path(text, "config.json").is_file():
        raise TraceError(f"The folder {text} has no config.json.")
    if os.path.exists(text):
        return text
    if not text:
        raise TraceError("The model's name is empty. Give an id such as 'openai-community/gpt2'.")
    name = text.removeprefix("https://huggingface.co/").rstrip("/")
    if "://" in name:
        raise TraceError(f"{text} is an address. Give a model's id, its folder or its config.json.")
    is_path = name.startswith((".", os.sep)) or name.endswith(".json") or name.count("/") > 1
    if is_path or not isinstance(source, str):
        raise TraceError(f"There is no file or folder {text}.")
    return name


def _read_config(location: str, trusted: bool) -> Any:
    try:
        import transformers
    except ImportError:
        raise TraceError(
            f"Opening {location} needs transformers: pip install transformers."
        ) from None
    with (
        _explained(f"Cannot read the config of {location}"),
        tempfile.TemporaryDirectory() as clean,
    ):
        if os.path.exists(location):
            path = Path(location, "config.json") if os.path.isdir(location) else Path(location)
            if path.stat().st_size > MOST_CONFIG_BYTES:
                raise TraceError(f"{path} is too large to be a config. Give the model's folder.")
            fields = json.loads(path.read_bytes())
        else:
            fields, _ = transformers.PreTrainedConfig.get_config_dict(location)
        has_own_code = isinstance(fields, dict) and "auto_map" in fields
        if not isinstance(fields, dict) or not ("model_type" in fields or has_own_code):
            raise TraceError(f"The config of {location} has no model_type, such as 'llama'.")
        if (
            has_own_code
            and not trusted
            and fields.get("model_type") not in transformers.CONFIG_MAPPING
        ):
            raise TraceError(
                f"{location} comes with code of its own, which opening it would run. If you trust "
                "that code, pass trust_remote_code=True."
            )
        # transformers reads only plain UTF-8, and some editors add a byte order mark.
        Path(clean, "config.json").write_text(json.dumps(fields))
        # A config may name kernels to fetch and run. Choosing none here leaves torch's own.
        config = transformers.AutoConfig.from_pretrained(
            location if has_own_code and trusted else clean,
            trust_remote_code=trusted,
            attn_implementation=None,
            experts_implementation=None,
        )
    config.name_or_path = location
    return config


def _class_for(config: Any, trusted: bool) -> tuple[Any, dict[str, Any]]:
    """The class that the config names, or else the usual one for it; and options to build it."""
    import transformers

    named = next(iter(config.architectures or ()), "")
    if trusted:
        remote = {k: v for k, v in getattr(config, "auto_map", {}).items() if "AutoModel" in k}
        for auto in sorted(remote, key=lambda auto: not remote[auto].endswith(f".{named}")):
            return getattr(transformers, auto), {"trust_remote_code": True}
    found = getattr(transformers, named, None) if named else None
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found, {}
    for heads in (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if type(config) in heads:
            return heads[type(config)], {}
    return transformers.AutoModel, {"trust_remote_code": False}


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    """Turn any error into a `TraceError`: transformers raises every type for a bad config."""
    try:
        yield
    except TraceError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n\n")[0]
        raise TraceError(f"{failure}. {type(error).__name__}: {reason:.600}") from error
