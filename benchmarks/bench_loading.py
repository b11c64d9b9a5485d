"""A rank's peak memory while an exported file loads a folder. It reads Linux's counters."""

import json
import os
import re
import runpy
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from measure import Row, show
from torch.distributed.device_mesh import init_device_mesh

import hp_explore as hp

AXES = {"dp": 2, "tp": 2}
CONFIG = transformers.LlamaConfig(
    architectures=["LlamaForCausalLM"],
    hidden_size=1024,
    intermediate_size=4096,
    num_hidden_layers=8,
    num_attention_heads=8,
)


def megabytes(counter: str) -> float:
    found = re.findall(rf"{counter}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024 / 1e6


def work(rank: int, folder: Path) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=4, rank=rank)
    mesh = init_device_mesh("cpu", tuple(AXES.values()), mesh_dim_names=tuple(AXES))
    file = runpy.run_path(str(folder / "parallel.py"))
    for _ in range(2):  # The first time imports the libraries.
        with torch.device("meta"):
            model = file["parallelize"](transformers.LlamaForCausalLM(CONFIG), mesh)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = megabytes("VmRSS")
        file["materialize"](model)
        file["load_pretrained"](model, folder)
        peak = megabytes("VmHWM") - before
    shards = sum(param.to_local().nbytes for param in model.parameters())
    largest = max(param.nbytes for param in model.parameters())
    (folder / f"rank{rank}").write_text(json.dumps([peak, (shards + largest) / 1e6]))
    dist.destroy_process_group()


def rows() -> list[Row]:
    program = hp.trace(CONFIG, batch=2, tokens=8)
    plan = hp.preset(program, hp.Mesh(**AXES), data="dp", tensor="tp", zero=3)
    with tempfile.TemporaryDirectory() as name:
        transformers.LlamaForCausalLM(CONFIG).save_pretrained(folder := Path(name))
        hp.infer(program, plan).export(folder / "parallel.py", "torch")
        torch.multiprocessing.spawn(work, (folder,), 4)
        peak, bound = max(json.loads(path.read_text()) for path in folder.glob("rank*"))
    title = "A rank's peak memory while loading 800 MB, `dp=2, tp=2`"
    return [Row(title, "its shards and the largest tensor", peak, bound, 1.0, "MB")]


if __name__ == "__main__":
    show(rows())
