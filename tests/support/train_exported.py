"""A user's training script, for torchrun: `train_exported.py FOLDER`. It needs no hp_explore."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM

NAME = "distilbert/distilgpt2"


def pretrained():
    return AutoModelForCausalLM.from_pretrained(NAME).eval()


def inputs(ids):
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def train(model, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True), []
    for ids in batches:
        loss = model(**inputs(ids)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(folder):
    sys.modules["hp_explore"] = None
    sys.path.insert(0, str(folder))
    from parallel import parallelize

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    batches = torch.load(folder / "batches.pt").chunk(2, dim=1)[mesh.get_local_rank("dp")]
    losses = train(parallelize(pretrained(), mesh), batches)
    (folder / f"losses_{dist.get_rank()}.json").write_text(json.dumps(losses))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
