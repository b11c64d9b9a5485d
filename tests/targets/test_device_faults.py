"""A device's failure is never a wrong plan, and a wrong plan is still wrong on a device."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from hp_explore.rules.examples import example_of

ROWS = hp.Plan(hp.Mesh(a=2), ["[a, _]"])


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: no kernel image is available for execution on the device",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
    ],
)
def test_a_gpu_that_fails_is_an_error_that_points_to_the_cpu(cuda, mlp, text):
    def fail_midway(fraction, name):
        cuda.failure = text if name == "down" else cuda.failure

    with cuda:
        with pytest.raises(hp.RunError, match=r"says nothing about the plan: .*device='cpu'"):
            mlp.run(progress=fail_midway)
        assert mlp.run(device="cpu").ok


def integer_product():
    a = torch.randint(4, (4, 4))
    return hp.trace(torch.matmul, (a, a))


def evaluated_lstm():
    return hp.trace(nn.LSTM(4, 4).eval(), (torch.randn(3, 2, 4),))


@pytest.mark.parametrize(
    ("traced", "message"),
    [
        (integer_product, "not implemented for 'Long'"),
        (evaluated_lstm, "cudnn RNN backward"),
        (lambda: hp.trace(*example_of("linalg_lstsq")), "right on cpu, but cuda:0 cannot run it"),
    ],
)
def test_a_call_that_a_gpu_does_not_make_as_the_cpu_does_is_no_wrong_plan(cuda, traced, message):
    sharded = hp.infer(traced(), hp.Plan(hp.Mesh(a=2)))
    assert sharded.run(backward=True, device="cpu").ok
    with cuda, pytest.raises(hp.RunError, match=message):
        sharded.run(backward=True)


def test_ties_that_a_gpu_orders_otherwise_match_its_own_unsharded_answer(cuda, with_rule):
    x = torch.randint(3, (4, 8)).float()
    program = hp.trace(torch.argsort, (x,))
    with cuda:
        run = hp.infer(program, ROWS).run()
        assert not torch.equal(run.fetch(0)[0].cpu(), x[:2].argsort())
    assert run.ok and "give different unsharded answers" in run.notes[0]
    with_rule(torch.argsort, "i j -> i j")
    sharded = hp.infer(program, hp.Plan(hp.Mesh(a=2), ["[_, a]"]))
    with cuda:
        assert sharded.run().outcome == "wrong"


def test_a_kernel_that_errs_on_a_gpus_shards_alone_is_not_checked(cuda, with_rule):
    def kernel(x):
        return x * (2 if len(x) < 4 and cuda.device_of(x).type == "cuda" else 1)

    sharded = hp.infer(hp.trace(with_rule(kernel, "i j -> i j"), (torch.ones(4, 2),)), ROWS)
    with cuda:
        run = sharded.run()
    assert run.outcome == "not checked" and "The plan is right on cpu" in run.notes[0]


def test_an_input_out_of_range_never_reaches_the_gpu(cuda):
    ids, table = torch.arange(4), torch.randn(8, 4)
    sharded = hp.infer(hp.trace(F.embedding, (ids, table)), hp.Plan(hp.Mesh(a=2), ["[a]", None]))
    with cuda:
        with pytest.raises(hp.TraceError, match="fails on these inputs"):
            sharded.run((ids + 8, table))
        assert sharded.run().ok


def test_an_index_that_a_wrong_rule_puts_out_of_range_never_reaches_the_gpu(cuda, with_rule):
    def last_row_added(x):
        return x + F.embedding(torch.tensor([3], device=x.device), x)

    sharded = hp.infer(hp.trace(with_rule(last_row_added, "i j -> i j"), (torch.ones(4, 2),)), ROWS)
    with cuda:
        run = sharded.run()
        with pytest.raises(hp.RunError, match="never computed"):
            run.fetch(0)
    assert run.outcome == "wrong" and cuda.failure is None


@torch.library.custom_op("device_tests::double", mutates_args=(), device_types="cuda")
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("device_tests::shapeless", mutates_args=(), device_types="cuda")
def shapeless(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def test_an_operator_with_only_a_cuda_kernel_is_traced_by_its_fake_one():
    program = hp.trace(lambda x: double(x).sum(1), (torch.ones(4, 2),))
    assert program.outputs["0"].type.shape == (4,)
    with pytest.raises(hp.RunError, match=r"'CPU' backend.*device='cuda'"):
        hp.infer(program, ROWS).run()
    with pytest.raises(hp.TraceError, match="register_fake"):
        hp.trace(shapeless, (torch.ones(4, 2),))
