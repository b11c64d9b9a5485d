"""Hugging Face folders of safetensors, read and written without the whole model on any rank."""

import copy
import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.mesh import MESH
from hp_explore.codegen.runtime.training.checkpoint import fill, state_dict
from hp_explore.codegen.runtime.training.engine import local, reduced
from hp_explore.codegen.runtime.training.materialize import places_of_tensors


def saved_tensors(base: Any, folder: Path, wanted: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The folder's tensors under the model's names, one at a time. Most are read only in part."""
    from safetensors import safe_open
    from transformers import conversion_mapping, core_model_loading

    index = folder / "model.safetensors.index.json"
    listed = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ()
    files = [folder / name for name in sorted({*listed}) or ["model.safetensors"]]
    paths = {key: path for path in files for key in safe_open(path, "pt").keys()}  # noqa: SIM118
    changes = conversion_mapping.get_model_conversion_mapping(base)
    merges = [each for each in changes if hasattr(each, "operations")]
    renames = [each for each in changes if not hasattr(each, "operations")]
    merged: dict[str, Any] = {}

    def reader(key: str) -> Callable[[], torch.Tensor]:
        return lambda: safe_open(paths[key], "pt").get_tensor(key)

    for key in sorted(paths, key=core_model_loading.dot_natural_key):
        name, pattern = core_model_loading.rename_source_key(
            key, renames, merges, base.base_model_prefix, wanted
        )
        if key in wanted or (name in wanted and not pattern):
            yield key if key in wanted else name, safe_open(paths[key], "pt").get_slice(key)
        elif name in wanted:  # Such as experts, which are saved apart and used as one tensor.
            merge = next(each for each in merges if pattern in each.source_patterns)
            merged.setdefault(name, copy.deepcopy(merge)).add_tensor(
                name, key, pattern, reader(key)
            )
    for name, merge in merged.items():
        made = merge.convert(name, model=base, config=base.config)
        yield from ((key, x[0] if isinstance(x, list) else x) for key, x in made.items())
        del made


def load_pretrained(model: Any, folder: str | os.PathLike[str]) -> None:
    """Reads this rank's shards from a folder that `save_pretrained` of transformers wrote."""
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    own, wanted = state_dict(model), {}
    for places in places_of_tensors(model).values():
        for name, _, _ in (place for place in places if place[0] in own):
            plain = name if base is model else name.removeprefix("base_model.model.")
            wanted[plain.replace(".base_layer.", ".")] = places[0][0]  # One name for tied ones.
    loaded = set()
    for name, source in saved_tensors(base, Path(folder), wanted):
        if name in wanted:
            fill(name, own[wanted[name]], source)
            loaded.add(wanted[name])
    # An adapter or a new head is in no such folder, and must have been drawn.
    left = [name for name in dict.fromkeys(wanted.values()) if name not in loaded]
    if missing := [x for x in left if ".lora_" not in x or local(own[x]).isnan().any()]:
        if any(local(own[name]).isnan().any() for name in missing):
            raise ValueError(
                f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}. If "
                "those are new, draw them first with materialize(model, init=True)."
            )
        warnings.warn(f"{folder} lacks {missing}, which keep their values.", stacklevel=2)


def save_pretrained(model: Any, folder: str | os.PathLike[str], file_bytes: int = 2**31) -> None:
    """Writes a folder for `from_pretrained`, or peft's adapter. All ranks must see that folder.

    The first rank holds one file at a time, of about `file_bytes`.
    """
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file

    folder, is_adapter = Path(folder), hasattr(model, "peft_config")
    scratch, places = folder / "shards.partial", places_of_tensors(model)
    repeated = {name for each in places.values() for name, _, _ in each[1:]}
    trained = {each[0][0] for tensor, each in places.items() if tensor.requires_grad}
    state = {name: x for name, x in state_dict(model).items() if name not in repeated}
    if is_adapter:
        state = {name: x for name, x in state.items() if name in trained or ".lora_" in name}
    dcp.save(state, checkpoint_id=scratch)
    if dist.get_rank() == 0:
        groups: list[dict[str, torch.Tensor]] = [{}]
        for name, saved in (
            dcp.FileSystemReader(scratch).read_metadata().state_dict_metadata.items()
        ):
            whole = torch.empty(saved.size, dtype=saved.properties.dtype, device="meta")  # type: ignore[union-attr]
            if not is_adapter and sum(x.nbytes for x in groups[-1].values()) >= file_bytes:
                groups.append({})
            groups[-1][name] = whole
        files: dict[str, str] = {}
        for number, group in enumerate(groups, 1):
            tensors = {name: torch.empty_like(x, device="cpu") for name, x in group.items()}
            dcp.load(tensors, checkpoint_id=scratch, no_dist=True)
            if is_adapter:
                model.save_pretrained(folder, state_dict=tensors, save_embedding_layers=False)
            else:
                file = f"model-{number:05}-of-{len(groups):05}.safetensors"
                save_file(tensors, folder / file, metadata={"format": "pt"})
                files |= dict.fromkeys(tensors, file)
        if not is_adapter:
            index = json.dumps({"metadata": {}, "weight_map": files}, indent=2)
            (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")
            (folder / "model.safetensors").unlink(missing_ok=True)  # It would be read instead.
            config = copy.deepcopy(model.config)
            config.architectures = [type(model).__name__.removeprefix("FSDP")]
            config.save_pretrained(folder)
            if getattr(model, "generation_config", None):
                model.generation_config.save_pretrained(folder)
        shutil.rmtree(scratch)
    reduced(torch.zeros(()), MESH.shape).item()  # No rank returns before the folder is complete.
