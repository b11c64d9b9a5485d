import sys

import pytest
import torch
from torch import nn

import hp_explore as hp
from tests.support.exported import code_of, inferred
from tests.support.forwards import BATCH, MEGATRON, Heads, Mlp, tokens

MESH = hp.Mesh(dp=1, tp=2)
TARGETS = "tests.support.rule_targets"


def ruled(**rules):
    torch.manual_seed(0)
    model = nn.Sequential(Mlp(), Mlp())
    ends = {"{0,1}": {0: "[dp, tp, _]"}}
    pins = {
        "params": MEGATRON,
        "module_inputs": {"{0,1}": {0: "[dp, _, _]"}},
        "module_outputs": ends,
    }
    return inferred(model, (tokens(),), MESH, **BATCH, **pins, **rules)


def preview(sharded, index):
    return code_of(sharded).preview(sharded.program.root.nodes[index])


def test_an_injection_runs_between_the_modules_collectives_and_is_not_imported():
    sharded = ruled(injections=[{"fqn": "1", "local_compute_fn": "no_such_package.fast.mlp"}])
    shown = preview(sharded, 1)
    text = shown.generated_text
    assert (
        text.index("all_gather(x") < text.index("mlp(self, x)") < text.index("reduce_scatter(res")
    )
    assert "Gets x as [dp, _, _]" in text
    assert "Must give output 0 as [dp, _, _] sum(tp)" in text
    assert "no_such_package.fast.mlp" in shown.why
    assert "mlp(self" not in preview(sharded, 0).generated_text
    assert "from no_such_package.fast import mlp" in sharded.code
    assert "no_such_package" not in sys.modules


def test_a_replacement_in_the_models_own_package_wins_over_the_factory():
    def text(target):
        rule = {"match": "0", "factory": "theirs.make", "replacement_target": target}
        return code_of(ruled(module_overrides=[rule])).text_as_traced

    assert 'replace(model, ["0"], Identity)' in text("torch.nn.Identity")
    assert 'replace(model, ["0"], make)' in text("elsewhere.Identity")


def test_a_wrapper_goes_around_a_forward_that_is_edited_inside():
    params = {"qkv.weight": "[3*tp, _]", "down.weight": "[_, tp]"}
    rules = [{"match": "0", "inner_wrapper": f"{TARGETS}.checkpointed"}]
    params = {f"0.{name}": layout for name, layout in params.items()}
    sharded = inferred(nn.Sequential(Heads()), (tokens(),), MESH, params=params, injections=rules)
    assert "// TP" in preview(sharded, 0).generated_text
    assert sharded.run(backward=True, allow_imports=True).ok


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"match": "0.upp"}, r"0\.upp.*0\.up"),
        ({"match": "0.up", "module_type": "Conv2d"}, "wants a Conv2d, but 0.up is a Linear"),
    ],
)
def test_a_rule_that_fits_no_module_is_an_error(rule, message):
    with pytest.raises(hp.PlanError, match=message):
        ruled(injections=[rule | {"local_compute_fn": "a.b"}]).code  # noqa: B018


def test_rules_of_every_kind_run_and_match():
    overrides = [{"match": "0", "factory": f"{TARGETS}.Rebuilt"}]
    injections = [
        {"match": "1", "local_compute_fn": f"{TARGETS}.fused_mlp"},
        {"match": "*", "module_type": "Mlp", "inner_wrapper": f"{TARGETS}.checkpointed"},
    ]
    sharded = ruled(module_overrides=overrides, injections=injections)
    assert sharded.run(backward=True, allow_imports=True).ok


def test_a_wrong_rule_is_caught():
    sharded = ruled(injections=[{"match": "1", "local_compute_fn": f"{TARGETS}.wrong_mlp"}])
    assert not sharded.run(allow_imports=True).ok
