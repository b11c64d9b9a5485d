"""Convolution, pooling and upsampling along sharded positions."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from tests.support.shards import seen_and_listed

PADDINGS = ("reflect", "replicate", "circular")


def along_rows(model, x, layout="[_, _, sp]", ranks=3):
    sharded = hp.infer(hp.trace(model, (x,)), hp.Plan(hp.Mesh(sp=ranks, tp=2), inputs=[layout]))
    run = sharded.run(backward=True)
    assert run.ok, (model, run)
    seen, listed = seen_and_listed(sharded, run)
    assert seen == listed
    return sharded, [(c.kind, c.bytes) for c in sharded.collectives if c.phase == "forward"]


def test_every_geometry_of_a_convolution_is_right_and_most_need_only_a_halo():
    x = torch.randn(1, 2, 12, requires_grad=True)
    for kernel, stride, padding, dilation in itertools.product(
        (1, 2, 3, 4), (1, 2), (0, 1, 2), (1, 2)
    ):
        layer = nn.Conv1d(2, 2, kernel, stride, padding, dilation)
        _, sent = along_rows(layer, x)
        if layer(x).size(2) * stride == 12 and padding < kernel:
            assert {kind for kind, _ in sent} <= {"permute"}, layer


def test_every_padding_before_a_convolution_is_right():
    x = torch.randn(1, 2, 12, requires_grad=True)
    for kernel, stride, before, after in itertools.product((2, 3), (1, 2), (0, 1, 2), (0, 1)):
        layer = nn.Sequential(nn.ReflectionPad1d((before, after)), nn.Conv1d(2, 2, kernel, stride))
        along_rows(layer, x)


def test_every_geometry_of_a_transposed_convolution_is_right():
    x = torch.randn(1, 2, 12, requires_grad=True)
    for kernel, stride, padding in itertools.product((1, 2, 3, 5), (1, 2, 3), (0, 1, 2)):
        extra = (stride + 2 * padding - kernel) % stride
        layer = nn.ConvTranspose1d(2, 2, kernel, stride, padding, extra)
        _, sent = along_rows(layer, x)
        if layer(x).size(2) == 12 * stride:
            assert {kind for kind, _ in sent} <= {"permute"}, layer


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        (nn.Conv2d(4, 4, 3, padding="same", groups=2), [1, 1]),
        (nn.Conv2d(4, 4, 7, 2, 3), [3, 2]),
        (nn.Conv2d(4, 4, 2, 2), []),
        *((nn.Conv2d(4, 4, 5, padding=2, padding_mode=mode), [2, 2]) for mode in PADDINGS),
        (nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 4, 3, 2)), [1]),
        (nn.Sequential(nn.ConstantPad2d((1, 1, 2, 0), 0.5), nn.MaxPool2d(3, 1)), [2]),
        (nn.ConvTranspose2d(4, 4, 4, 2, 1), [1, 1]),
        (nn.ConvTranspose2d(4, 4, 2, 2), []),
        (nn.Upsample(scale_factor=2, mode="bilinear"), [1, 1]),
        (nn.Upsample(scale_factor=4, mode="bicubic"), [2, 2]),
        (nn.PixelShuffle(2), []),
        (nn.PixelUnshuffle(2), []),
        (nn.MaxPool2d(3, 2, 1), [1]),
        (nn.AvgPool2d(3, 1, 1), [1, 1]),
        (nn.AvgPool2d(2), []),
        (nn.Upsample(scale_factor=2), []),
        (lambda x: F.interpolate(x, size=(48, 4)), []),
    ],
)
def test_neighbours_lend_only_the_rows_that_windows_reach(layer, rows):
    x = torch.randn(2, 4, 12, 4).sub(3).requires_grad_()
    sharded, sent = along_rows(layer, x, "[tp, _, sp, _]")
    assert sent == [("permute", count * 4 * 4 * 4) for count in rows]
    assert str(sharded.outputs[0]) == "[tp, _, sp, _]"


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 4, 3, padding=1),
        nn.Conv2d(4, 4, 11, padding=5),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True),
    ],
)
@pytest.mark.parametrize("layout", ["[_, _, sp, tp]", "[_, _, zigzag(sp), _]"])
def test_what_no_halo_covers_is_still_right(layer, layout):
    along_rows(layer, torch.randn(1, 4, 12, 4, requires_grad=True), layout)


def test_strict_refuses_a_halo():
    program = hp.trace(nn.Conv1d(2, 2, 3, padding=1), (torch.randn(1, 2, 8),))
    with pytest.raises(hp.LayoutError, match=r"neighbours' shards \(halo\)"):
        hp.infer(program, hp.Plan(hp.Mesh(sp=2), inputs=["[_, _, sp]"]), strict=True)
