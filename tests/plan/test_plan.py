import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hp_explore as hp
from hp_explore.plan import ModelRecord, SourceRule

MESH = hp.Mesh(dp=2, tp=4)
SAVED = Path(__file__).parent / "saved" / "every_section.yaml"


def test_every_spelling_of_a_layout_gives_the_same_plan():
    spellings = ["[dp, _]", ["dp", None], ("dp", "_"), MESH.layout("[dp,_]")]
    assert len({hp.Plan(MESH, [spelling], params={"w": spelling}) for spelling in spellings}) == 1


def test_the_order_of_patterns_is_part_of_a_plan():
    pins = {"*": "[_]", "w": "[tp]"}
    assert hp.Plan(MESH, params=pins) != hp.Plan(MESH, params=dict(reversed(pins.items())))


def test_a_pin_that_is_added_again_moves_to_where_it_wins():
    plan = hp.Plan(MESH, params={"w": "[tp]", "*": "[_]"})
    assert list(plan.replace(params=plan.params | {"w": "[dp]"}).params) == ["*", "w"]


def test_a_plan_cannot_be_changed():
    pins = {"w": "[tp]"}
    plan = hp.Plan(MESH, params=pins)
    pins.clear()
    with pytest.raises(AttributeError, match="replace"):
        plan.params = {}
    with pytest.raises(TypeError):
        plan.params["w"] = "[dp]"
    assert plan.params == {"w": MESH.layout("[tp]")}


def test_a_plan_survives_pickling():
    plan = hp.Plan.load(SAVED)
    again = pickle.loads(pickle.dumps(plan))
    assert (again, hash(again), again.model) == (plan, hash(plan), plan.model)


def test_a_new_mesh_keeps_the_layouts():
    wider = hp.Plan(MESH, ["[tp]"]).replace(mesh=hp.Mesh(tp=8))
    assert wider.inputs[0].local_shape((16,)) == (2,)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"inputs": ["[dp]", "[tq]"]}, r"inputs\[1\]: .*Did you mean 'tp'"),
        ({"inputs": ["dp", None]}, r"two pairs of brackets"),
        ({"params": ["[dp]"]}, r"params: Expected keys and values"),
        ({"params": {"{a": "[dp]"}}, r"never closed"),
        ({"module_inputs": {"mlp": "[dp]"}}, r"module_inputs\['mlp'\]: Expected keys"),
        ({"module_outputs": {"mlp": {0: "[]", "0": "[]"}}}, r"pinned twice"),
        ({"pipeline": {"axis": "tp", "starts": ["a"]}}, r"tp=4 makes 4 stages"),
        ({"pipeline": {"axis": "dp", "starts": ["a"]}, "inputs": ["[dp]"]}, r"holds the pipeline"),
        ({"injections": [{"match": "a"}]}, r"injections\[0\]: The rule does nothing"),
        ({"injections": [{"match": "a", "inner_wrapper": "os.system('x')"}]}, r"not a dotted"),
        ({"module_overrides": [{"factory": "a.b"}]}, r"exactly one of match, fqn and fqns"),
        ({"parms": {}}, r"Did you mean 'params'"),
    ],
)
def test_a_mistake_names_its_place_and_cause(sections, message):
    with pytest.raises((hp.PlanError, hp.LayoutError), match=message):
        hp.Plan(MESH).replace(**sections)


def test_overrides_and_injections_become_one_list_of_rules():
    plan = hp.Plan(
        MESH,
        module_overrides=[{"fqn": "norm", "factory": "kernels.norm"}],
        injections=[{"fqns": ["a", "b"], "local_compute_fn": {"_target_": "kernels.mlp"}}],
    )
    assert plan.source_rules == (
        SourceRule(("norm",), factory="kernels.norm"),
        SourceRule(("a", "b"), local_compute_fn="kernels.mlp"),
    )


@pytest.mark.parametrize(
    ("declared", "used"), [("torch.nn.RMSNorm", "torch.nn.RMSNorm"), ("other.Norm", "mine.make")]
)
def test_a_replacement_target_wins_only_in_the_models_own_package(declared, used):
    rule = SourceRule(("*",), factory="mine.make", replacement_target=declared)
    assert rule.replacement(torch.nn.Sequential) == used


def test_a_plan_says_how_another_model_differs_from_its_own():
    made_for = ModelRecord.of(hp.trace(torch.nn.Linear(4, 4), (torch.ones(2, 4),)))
    assert made_for.differences(hp.trace(torch.nn.Linear(4, 4), (torch.ones(2, 4),))) == []
    assert made_for.differences(hp.trace(torch.nn.Linear(8, 4), (torch.ones(2, 8),))) == [
        "The plan was made for 20 parameters, not 36.",
        "Input input was float32[2, 4] when the plan was made, and is float32[2, 8].",
    ]


def test_loading_a_plan_imports_neither_torch_nor_its_rules(tmp_path):
    (tmp_path / "my_kernels.py").write_text("raise SystemExit(3)")
    code = "import sys, hp_explore as hp; repr(hp.Plan.load(sys.argv[1])); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, SAVED],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert not {"torch", "my_kernels"} & set(done.stdout.split())
