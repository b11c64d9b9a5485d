import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

import hp_explore as hp
from tests.support import train_exported
from tests.support.exported import code_of

TEXT = (
    "A matrix that is split by columns gives each device some of the features. The next one is "
    "split by rows, so that each device ends with a part of a sum, and one exchange adds them up."
)


def test_distilgpt2_takes_20_steps_under_torchrun_and_follows_the_single_process_loss(tmp_path):
    ids = torch.tensor(AutoTokenizer.from_pretrained(train_exported.NAME)(TEXT).input_ids)
    batches = torch.stack([ids.roll(-step)[:16].view(2, 8) for step in range(20)])
    model = train_exported.pretrained()
    program = hp.trace(model, (), train_exported.inputs(batches[0]))
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(dp=2, tp=2), data="dp", tensor="tp"))
    (tmp_path / "parallel.py").write_text(code_of(sharded).text_as_traced, "utf-8")
    torch.save(batches, tmp_path / "batches.pt")
    wanted = train_exported.train(model, batches)
    assert sum(wanted[-5:]) < 0.8 * sum(wanted[:5])

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr", "127.0.0.1", "--nproc-per-node", "4"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    # The weights are in the cache by now.
    settings = {"GLOO_SOCKET_IFNAME": loopback, "HF_HUB_OFFLINE": "1"}
    # glibc would hand each freed gradient back to the system, and that takes a third of the time.
    settings |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
    command = [*torchrun, *options, train_exported.__file__, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert done.returncode == 0, done.stderr[-4000:]
    for rank in range(4):
        losses = json.loads((tmp_path / f"losses_{rank}.json").read_text())
        assert losses == pytest.approx(wanted, rel=1e-3)
