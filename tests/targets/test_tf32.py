"""TF32 is off during a run, by torch's older flags and its newer ones, and then as it was."""

import contextlib

import pytest
import torch
from torch import nn

import hp_explore as hp

BACKENDS = torch.backends
FLAGS = [BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.mkldnn.matmul]


class WithoutCudnn(nn.Conv1d):
    def forward(self, x):
        with BACKENDS.cudnn.flags(enabled=False):  # As transformers' CTC loss does.
            x = x * 2
        return super().forward(x)


def flags():
    older = []
    for read in (torch.get_float32_matmul_precision, lambda: BACKENDS.cudnn.allow_tf32):
        with contextlib.suppress(RuntimeError):
            older.append(read())
    return [flag.fp32_precision for flag in FLAGS], older


@pytest.fixture(autouse=True)
def torchs_defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    BACKENDS.cudnn.set_flags(_allow_tf32=True)
    BACKENDS.cuda.matmul.fp32_precision = BACKENDS.mkldnn.matmul.fp32_precision = "none"


def convolution(layer=nn.Conv1d):
    return hp.infer(
        hp.trace(layer(2, 2, 1), (torch.randn(4, 2, 3),)), hp.Plan(hp.Mesh(a=2), ["[a, _, _]"])
    )


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_both_kinds_of_flag_say_full_precision_during_a_run(cuda, precision):
    torch.set_float32_matmul_precision(precision)
    sharded, before, seen = convolution(), flags(), []
    with cuda:
        sharded.run(progress=lambda *_: seen.append(flags()))
    assert seen[0] == (["ieee"] * 4, ["highest", False]) and flags() == before


def test_a_setting_by_the_newer_flags_alone_is_kept_too(cuda):
    BACKENDS.cuda.matmul.fp32_precision = "tf32"
    sharded, before, seen = convolution(), flags(), []
    with cuda:
        sharded.run(progress=lambda *_: seen.append(flags()))
    assert seen[0][0] == ["ieee"] * 4 and flags() == before


def test_the_cpu_multiplies_in_float32_too_and_cudnn_is_left_alone_where_unused(cuda, mlp):
    torch.set_float32_matmul_precision("medium")
    seen = []
    with cuda:
        mlp.run(progress=lambda *_: seen.append(flags()[0]))
    assert seen[0] == ["ieee", "tf32", "tf32", "ieee"]


def test_a_model_may_set_cudnns_flags_itself(cuda):
    sharded = convolution(WithoutCudnn)
    with cuda:
        assert sharded.run().ok
