import os
import pydoc_data.topics
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hp_explore as hp

pytestmark = pytest.mark.slow

NAME, BATCH, TOKENS, STEPS = "distilbert/distilgpt2", 2, 8, 3


def trained_alone(model):
    text = str(pydoc_data.topics.topics)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    for step in range(STEPS):
        generator = torch.Generator().manual_seed(step)
        starts = torch.randint(len(tokens), (BATCH, 1), generator=generator)
        ids = tokens[starts + torch.arange(TOKENS)]
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, ids


def test_the_script_trains_distilgpt2_by_its_own_torchrun_line_as_one_process_does(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    ids = torch.zeros(BATCH, TOKENS, dtype=torch.long)
    program = hp.trace(model, (), {"input_ids": ids, "labels": ids.clone(), "use_cache": False})
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(tp=2), tensor="tp"))
    sharded.export(tmp_path / "parallel.py", "torch", script=tmp_path / "train.py")
    wanted, last = trained_alone(model)

    processes = re.search("torchrun (.*) train.py", (tmp_path / "train.py").read_text())[1].split()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", *processes]
    script = ["--local-addr", "127.0.0.1", "train.py", "--steps", str(STEPS), "--out", "out"]
    (tmp_path / "hp_explore.py").write_text("raise ImportError('The files must do without it.')")
    settings = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    # glibc would hand each freed gradient back to the system, and that takes a third of the time.
    settings |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
    done = subprocess.run(
        [*torchrun, *script],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | settings,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    losses = [float(x) for x in re.findall(r"loss ([\d.]+)", done.stdout)]
    assert losses == pytest.approx(wanted, rel=1e-3)
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    got, want = (each(input_ids=last, labels=last).loss.item() for each in (again, model))
    assert got == pytest.approx(want, rel=1e-3)
