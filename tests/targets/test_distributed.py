"""The generated file on real processes: plans, source rules and `torch.compile`."""

import sys
import types

import pytest
import torch

import hp_explore as hp
from tests.support import runs
from tests.support.models import tiny_program
from tests.support.runs import MLP, megatron, with_body
from tests.support.shards import assert_holds, seen_and_listed


def on_workers(sharded, **options):
    return sharded.run(target="distributed", backward=True, device="cpu", **options)


def test_workers_give_the_unsharded_result_and_say_where_they_ran(mlp):
    x = torch.randn(6, 8)
    run = mlp.run((x,), target="distributed", device="cpu")
    assert run.ok and run.device == "cpu (gloo)"
    model = mlp.program.root.callee
    assert_holds(run.fetch(0), mlp.outputs[0], model(x))
    assert_holds(run.fetch("up:linear"), run.layout("up:linear"), model.up(x))
    assert model.up.weight.shape == (32, 8)
    assert [row.module for row in run.profile().rows if row.estimate and row.name == "linear"] == [
        "up",
        "down",
    ]


def test_workers_compute_in_the_plans_precision_and_say_what_they_left_out():
    model = MLP()
    program = hp.trace(model, (torch.randn(4, 8),))
    plan = hp.preset(program, hp.Mesh(dp=2), data="dp", zero=1, precision="bf16", microbatches=2)
    run = on_workers(hp.infer(program, plan))
    assert run.ok, run
    gradient = run.fetch_grad("up.weight")[0]
    assert (gradient.dtype, gradient.shape) == (torch.bfloat16, model.up.weight.shape)
    assert model.up.weight.dtype == torch.float32
    assert "not in float32" in " ".join(run.notes) and "entire batch at once" in " ".join(run.notes)


def test_a_lone_operator_runs_on_uneven_shards_and_a_mesh_with_its_own_ranks():
    plan = hp.Plan(hp.Mesh(a=3, ranks=[7, 2, 5]), ["[_, a]"])
    sharded = hp.infer(hp.trace(torch.sort, (torch.randn(4, 5, requires_grad=True),)), plan)
    assert on_workers(sharded).ok


@pytest.mark.parametrize(
    ("family", "mesh", "roles"),
    [
        ("llama", {"dp": 2, "tp": 2}, {"data": "dp", "tensor": "tp", "zero": 1, "sequence": True}),
        ("llama", {"dp": 2}, {"data": "dp", "zero": 3}),
        ("llama", {"cp": 2}, {"context": "cp"}),
        ("llama", {"pp": 2, "tp": 2}, {"pipeline": "pp", "tensor": "tp"}),
        ("mixtral", {"ep": 2}, {"expert": "ep"}),
    ],
)
def test_the_collectives_of_a_real_run_are_exactly_those_listed(family, mesh, roles):
    program = tiny_program(family)
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(**mesh), **roles))
    run = on_workers(sharded, bucket_bytes=0)
    assert run.ok, run
    seen, listed = seen_and_listed(sharded, run)
    assert seen == listed
    if "expert" not in roles:  # There, the listed bytes are those of even routing.
        listed_bytes = {
            (each.step, each.hop, each.phase): each.bytes for each in sharded.collectives
        }
        for timing in (timing for timing in run.timings if timing.axes):
            due = listed_bytes.pop((timing.step, timing.hop, timing.phase))
            is_padded = "embed_tokens" in timing.name and roles.get("zero")  # 67 rows go as 68.
            assert timing.bytes == due or (is_padded and timing.bytes * 67 == due * 68)
        assert not listed_bytes


def test_gradient_reductions_are_merged_into_buckets():
    sharded = hp.infer(hp.trace(MLP(), (torch.randn(6, 8),)), hp.Plan(hp.Mesh(dp=2), ["[dp, _]"]))
    run = on_workers(sharded)
    (bucket,) = [timing for timing in run.timings if timing.axes]
    assert run.ok and len(sharded.collectives) == 4
    assert bucket.bytes == sum(each.bytes for each in sharded.collectives)


def test_a_model_with_dropout_and_weights_on_meta_runs_on_workers():
    with torch.device("meta"):
        model = MLP(dropout=0.5)
    run = on_workers(megatron(model, torch.randn(6, 8), hp.Mesh(tp=2)))
    assert run.ok and "given the random numbers" in run.notes[-1]
    with pytest.raises(hp.RunError, match="Workers return no intermediate values"):
        run.fetch("act:silu")


def test_a_model_and_a_rule_from_a_notebook_reach_the_workers(monkeypatch):
    notebook = types.ModuleType("a_notebook")
    monkeypatch.setitem(sys.modules, notebook.__name__, notebook)
    cell = (
        "from tests.support.runs import MLP\n"
        "class Scaled(MLP):\n    def forward(self, x): return super().forward(x) * SCALE\n"
        "def silu(module, x): return x * x.sigmoid()\n"
        "SCALE = 3"
    )
    exec(cell, vars(notebook))
    sharded = megatron(notebook.Scaled(), torch.randn(6, 8), hp.Mesh(tp=2))
    assert on_workers(with_body(sharded, "a_notebook.silu"), allow_imports=True).ok


def test_a_model_that_cannot_be_sent_is_refused_with_the_reason():
    model = MLP()
    model.batches = (n for n in range(3))
    with pytest.raises(hp.RunError, match=r"cannot be sent to the workers.*generator"):
        on_workers(megatron(model, torch.randn(6, 8), hp.Mesh(tp=2)))


@pytest.mark.parametrize(
    ("section", "key", "right", "wrong"),
    [
        ("module_overrides", "factory", "own_silu_module", "relu_module"),
        ("injections", "local_compute_fn", "own_silu", "silu_with_a_wrong_gradient"),
        ("injections", "inner_wrapper", "unchanged", "doubled"),
    ],
)
def test_a_source_rule_is_run_and_a_wrong_one_is_caught(mlp, section, key, right, wrong):
    def run_with(name):
        rules = {section: [{"match": "act", key: f"{runs.__name__}.{name}"}]}
        sharded = hp.infer(mlp.program, mlp.plan.replace(**rules))
        return sharded.run(backward=True, allow_imports=True, device="cpu")

    assert run_with(right).ok
    run = run_with(wrong)
    assert not run.ok and f"look at {runs.__name__}.{wrong} on act" in run.notes[-1]


def test_a_rule_is_imported_only_by_a_run_that_allows_it(mlp, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    mark, kernel = tmp_path / "imported", tmp_path / "a_kernel.py"
    kernel.write_text(f"open({str(mark)!r}, 'w').close()\ndef f(_, x): return x * x.sigmoid()\n")
    sharded = with_body(mlp, "a_kernel.f")
    sharded.plan.save(tmp_path / "plan.yaml")
    sharded = hp.infer(mlp.program, hp.Plan.load(tmp_path / "plan.yaml"))
    assert "a_kernel" in sharded.code
    with pytest.raises(hp.RunError, match=r"imports and calls a_kernel\.f.*allow_imports=True"):
        sharded.run()
    assert not mark.exists()
    assert sharded.run(allow_imports=True).ok and mark.exists()

    kernel.write_text("def f(_, x): return x\n")  # Warm workers must not keep the old one.
    assert not sharded.run(allow_imports=True).ok
    del sys.modules["a_kernel"]


@pytest.mark.parametrize("path", ["no_such_package.f", "math.nothing", "math.pi"])
def test_a_rule_that_names_no_function_is_refused(mlp, path):
    with pytest.raises(hp.RunError, match=f"A source rule names {path}"):
        with_body(mlp, path).run(allow_imports=True)


def test_the_compiled_target_runs_the_generated_code_under_torch_compile(mlp):
    options = {"target": "compiled", "compile_backend": "aot_eager", "backward": True}
    run = mlp.run(**options)
    seen, listed = seen_and_listed(mlp, run)
    assert run.ok and seen == listed
    telltale = with_body(mlp, runs.relu_once_compiled)
    assert on_workers(telltale, allow_imports=True).ok
    assert not telltale.run(allow_imports=True, **options).ok


@pytest.mark.parametrize("target", ["local", "distributed"])
@pytest.mark.parametrize("section", ["optimizer", "grads"])
def test_a_weight_that_is_updated_in_another_split_is_listed_as_moving_there(section, target):
    program = hp.trace(torch.nn.Linear(4, 4, bias=False), torch.randn(2, 4))
    pins = {"params": {"weight": "[a, _]"}, section: {"weight": "[_, a]"}}
    sharded = hp.infer(program, hp.Plan(hp.Mesh(a=2), **pins))
    options = {} if target == "local" else {"bucket_bytes": 0}
    run = sharded.run(target=target, backward=True, device="cpu", **options)
    seen, listed = seen_and_listed(sharded, run)
    # The gradient and the weight go from rows to columns, and the new weight comes back.
    assert run.ok and seen == listed == {("backward", "all_to_all", ("a",)): 3}


def test_an_unused_call_is_not_made_on_an_empty_shard():
    def forward(x):
        x.max(0)
        return x.sin()

    assert on_workers(
        hp.infer(hp.trace(forward, torch.randn(1)), hp.Plan(hp.Mesh(a=2), ["[a]"]))
    ).ok


def test_a_reduce_scatter_lists_its_axes_in_the_order_of_its_group():
    plan = hp.Plan(hp.Mesh(a=2, b=2), ["[_] sum(a, b)"], outputs=["[b*a]"])
    sharded = hp.infer(hp.trace(torch.clone, torch.randn(8)), plan)
    seen, listed = seen_and_listed(sharded, on_workers(sharded))
    assert seen == listed == {("forward", "reduce_scatter", ("b", "a")): 1}


class SkipsWhatItGets(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, x, y):
        received, own = self.first(x), self.last(y)
        either = (lambda a, b, c: a * b * c), (lambda a, b, c: c * 2)
        return torch.cond(own.abs().sum() < 0, *either, (x, received, own))


def test_no_stage_waits_for_the_gradient_of_what_an_untaken_branch_reads():
    inputs = [torch.randn(2, 4, requires_grad=True) for _ in range(2)]
    plan = hp.Plan(hp.Mesh(pp=2), pipeline={"axis": "pp", "starts": ["last"]})
    assert on_workers(hp.infer(hp.trace(SkipsWhatItGets(), inputs), plan), timeout=60).ok
