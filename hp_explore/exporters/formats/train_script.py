"""A training script to start from, for a transformers language model and its exported file."""

import json
import string

from hp_explore.codegen.emit.expressions import is_name, literal
from hp_explore.codegen.guards.other_calls import takes_labels, text_arguments
from hp_explore.exporters.multiline import block
from hp_explore.exporters.refusal import refuse
from hp_explore.inference import RankProgram

_GPUS_IN_A_NODE = 8
_SCRIPT = string.Template('''\
"""Trains the model under the plan in $module.py. Written by hp_explore, for you to edit.

    torchrun $processes train.py --text corpus.txt --steps 100

Run it again to resume. With --out ./model, it leaves a folder for `from_pretrained`.
"""

import argparse
import os
import pydoc_data.topics
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh

import $module as plan

AXES = $axes
BATCH, TOKENS = $batch, $tokens
PRETRAINED = $pretrained  # An id or a folder. With None, it trains from scratch, on bytes.
CONFIG = $config

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's own help")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"))
parser.add_argument("--out", type=Path)
options = parser.parse_args()

has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
if has_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo")
shape, names = tuple(AXES.values()), tuple(AXES)
device_mesh = init_device_mesh("cuda" if has_gpus else "cpu", shape, mesh_dim_names=names)

with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**CONFIG),
        dtype=$dtype,
        attn_implementation=$attention,
    )
model = plan.parallelize(model.train($training), device_mesh)
plan.materialize(model, init=PRETRAINED is None)
optimizer = plan.sharded_optimizer(model, torch.optim.AdamW, lr=options.lr)
scaler = plan.GradScaler(device_mesh.device_type, enabled=$scales)

text = options.text.read_text("utf-8-sig") if options.text else str(pydoc_data.topics.topics)
if PRETRAINED:
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
else:
    tokens = torch.tensor(list(text.encode())) % model.config.vocab_size

progress = {"step": 0}
if (options.checkpoint / ".metadata").exists():
    state = plan.state_dict(model, optimizer)
    dcp.load(saved := {"state": state, "progress": progress}, checkpoint_id=options.checkpoint)
    plan.load_state_dict(model, saved["state"], optimizer)
elif PRETRAINED:
    folder = PRETRAINED
    if not Path(folder).is_dir():
        folder = snapshot_download(PRETRAINED, allow_patterns="model*.safetensors*")
    plan.load_pretrained(model, folder)

for step in range(progress["step"], progress["step"] + options.steps):
    # Every rank draws the same global batch, and keeps its shard of it.
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens), (BATCH, 1), generator=generator)
    ids = tokens[(starts + torch.arange(TOKENS)) % len(tokens)]
    batch = plan.shard_inputs({"input_ids": ids, "labels": ids})
    loss = plan.train_step(model, batch, scaler=scaler)
    scaler.unscale_(optimizer)
    norm = plan.clip_grad_norm_(model, 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    progress["step"] = step + 1
    if dist.get_rank() == 0:
        print(f"step {step + 1}: loss {loss.item():.4f}, norm {norm.item():.3f}", flush=True)

state = plan.state_dict(model, optimizer)
dcp.save({"state": state, "progress": progress}, checkpoint_id=options.checkpoint)
if options.out:
    plan.save_pretrained(model, options.out)
dist.destroy_process_group()
''')


def train_script(ranks: RankProgram, module: str = "parallel_torch") -> str:
    """`module` is the name under which it imports the exported file."""
    program, model, size = ranks.program, ranks.program.root.callee, ranks.mesh.size
    given = text_arguments(program)
    reasons = (
        [] if is_name(module) else [f"It imports the exported file, and {module!r} is no name."]
    )
    if not (given and takes_labels(program) and type(model).__module__.startswith("transformers.")):
        reasons.append(
            f"It trains a causal language model of transformers, which {program.name} is not. The "
            "top of the exported file has the training loop for any model."
        )
    refuse("The training script", reasons, python_can=False)
    assert given is not None
    if "labels" not in given and not program.from_config:
        refuse("The training script", ["It needs the loss. Trace with labels."], python_can=False)
    nodes = f"--nnodes {size // _GPUS_IN_A_NODE} --rdzv-backend c10d --rdzv-endpoint HOST:29500 "
    is_one_node = size <= _GPUS_IN_A_NODE or size % _GPUS_IN_A_NODE
    precision, first = ranks.plan.precision, next(iter(model.parameters()))
    return _SCRIPT.substitute(
        module=module,
        processes=f"--nproc-per-node {size}" if is_one_node else f"{nodes}--nproc-per-node 8",
        axes=literal(dict(ranks.mesh.shape)),
        batch=given["input_ids"].shape[0],
        tokens=given["input_ids"].shape[1],
        pretrained=literal(program.origin or model.name_or_path or None),
        config=block(json.loads(model.config.to_json_string())),
        dtype=first.dtype,
        attention=literal(model.config._attn_implementation),
        training=bool(program.root.training),
        scales=(precision.compute if precision else str(first.dtype)).removeprefix("torch.")
        == "float16",
    )
