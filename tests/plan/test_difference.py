import hp_explore as hp
from hp_explore.plan.difference import Change, differences

PLAN = hp.Plan(
    hp.Mesh(dp=2, tp=2),
    inputs=["[dp]", None],
    params={"*": "[dp]", "a": "[tp]"},
    module_inputs={"m": {0: "[dp]"}},
)


def test_equal_plans_have_no_differences_whatever_model_they_name():
    assert differences(PLAN, PLAN.replace(model="other")) == []


def test_each_pin_that_differs_is_listed_by_its_keys():
    other = PLAN.replace(inputs=["[dp]", "[tp]"], module_inputs={}, mesh=hp.Mesh(dp=4, tp=2))
    assert differences(PLAN, other) == [
        Change("mesh", "", "Mesh(dp=2, tp=2)", "Mesh(dp=4, tp=2)"),
        Change("inputs", "1", "open", "[tp]"),
        Change("module_inputs", "m[0]", "[dp]", None),
    ]


def test_the_same_patterns_in_another_order_differ():
    other = PLAN.replace(params={"a": "[tp]", "*": "[dp]"})
    assert differences(PLAN, other) == [Change("params", "(order)", "*, a", "a, *")]


def test_the_step_differs_section_by_section_and_shows_in_the_plans_text():
    step = {"microbatches": 4, "recompute": ["attention", "*.mlp"], "loss_chunks": 2}
    before = PLAN.replace(precision={"compute": "bf16", "reduce": "bf16"})
    after = PLAN.replace(precision="bf16", **step)
    assert differences(before, after) == [
        Change("microbatches", "", None, "4"),
        Change("recompute", "", None, "attention, *.mlp"),
        Change("precision", "", "bfloat16 (stored as float32, reduced in bfloat16)", "bf16"),
        Change("loss_chunks", "", None, "2"),
    ]
    assert repr(after).endswith(
        "microbatches=4, recompute=('attention', '*.mlp'), precision='bf16', loss_chunks=2)"
    )
