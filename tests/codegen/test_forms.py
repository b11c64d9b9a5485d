"""Which form each module gets, and how the preview and the file read."""

import ast
import collections
import copy
import subprocess
import sys

import pytest
import torch

import hp_explore as hp
from hp_explore.codegen import attempts
from hp_explore.codegen.emit.link_runtime import library
from hp_explore.codegen.emit.listing import Form
from hp_explore.codegen.patcher import insert_collectives
from hp_explore.codegen.runtime.training import settings
from tests.support import forwards
from tests.support.exported import code_of, forms_of, inferred
from tests.support.forwards import BATCH, CASES, MEGATRON, MESH, case, tokens
from tests.support.small_models import HOSTILE, Stack


def generated(name):
    return code_of(case(name)).preview().generated_text


def fresh_mlp():
    return inferred(forwards.Mlp(), (tokens(),), MESH, params=MEGATRON, **BATCH)


@pytest.mark.parametrize("name", [name for name, (form, _) in CASES.items() if form])
def test_each_forward_gets_the_simplest_form_that_is_right(name):
    shown = code_of(case(name)).preview()
    assert shown.form == CASES[name][0], shown.why
    assert shown.why.startswith(shown.form.value.capitalize())


@pytest.mark.parametrize("name", CASES)
def test_the_file_holds_the_previewed_bodies(name):
    code = code_of(case(name))
    functions = [x for x in ast.parse(code.text_as_traced).body if isinstance(x, ast.FunctionDef)]
    bodies = [[*map(ast.dump, function.body)] for function in functions]
    for shown in code.forwards:
        if shown.form is not Form.UNTOUCHED:
            assert [*map(ast.dump, ast.parse(shown.generated_text).body[0].body)] in bodies


def test_an_edit_keeps_comments_and_formatting_and_marks_what_it_adds():
    shown = code_of(case("shared gather")).preview()
    kept = [line.text for line in shown.generated[1:] if not line.mark]
    assert kept == [line.text for line in shown.original[1:] if "return" not in line.text]
    added = [line for line in shown.generated if line.mark == "added" and "#" not in line.text[:5]]
    assert [line.text.split("(")[0].strip() for line in added] == [
        "x = all_gather",
        "return reduce_scatter",
    ]


def test_lines_lead_to_their_calls_and_collectives():
    for name in ("shared gather", "result by key", "sizes in a generator"):
        sharded = case(name)
        shown, nodes = code_of(sharded).preview(), set(sharded.program.root.nodes)
        for pane in (shown.original, shown.generated):
            assert {call for line in pane for call in line.calls} == nodes
        steps = {step for line in shown.generated if line.mark for step in line.steps}
        own = [each.step for each in sharded.collectives if each.phase == "forward"]
        assert own and steps.issuperset(own)


def test_size_arguments_are_divided_by_a_named_constant():
    assert "split(self.width // TP, dim=-1)" in generated("fused heads")
    assert "view(batch, length, self.heads // TP, -1)" in generated("fused heads")
    assert "\nTP = 2\n" in code_of(case("fused heads")).text_as_traced


def test_a_size_read_from_a_shard_is_made_unsharded_where_the_call_needs_that():
    assert "self.up(x) / (x.shape[0] * DP)" in generated("divides by the batch")


def test_a_patch_that_fails_validation_gives_way_to_the_next_form(monkeypatch):
    assert forms_of(fresh_mlp())[""] is Form.EDITED
    monkeypatch.setattr(insert_collectives.CollectiveInserter, "edits", [])
    assert forms_of(fresh_mlp())[""] is Form.WRAPPED
    monkeypatch.setattr(attempts.BodyWrapper, "_passed", lambda self: ["-x"])
    assert forms_of(fresh_mlp())[""] is Form.PRINTED


def test_a_preview_retraces_one_module_and_an_edit_elsewhere_none(monkeypatch):
    traced, choose = [], attempts.simplest_form
    monkeypatch.setattr(
        "hp_explore.codegen.select.simplest_form",
        lambda call: traced.append(call.region.name) or choose(call),
    )
    program = hp.trace(Stack(depth=3), (tokens(),))
    norm = program.root.nodes[1].nodes[0]
    for params in (MEGATRON, MEGATRON | {"layers.2.up.weight": "[_, _]"}):
        code_of(hp.infer(program, hp.Plan(MESH, params=params, **BATCH))).preview(norm)
    assert traced == ["layers.1.norm"]


def test_repeated_layers_share_one_forward():
    sharded = inferred(Stack(depth=5), (tokens(),), MESH, params=MEGATRON, **BATCH)
    blocks = [each for each in code_of(sharded).forwards if each.title == "Block"]
    assert [each.modules for each in blocks] == [tuple(f"layers.{n}" for n in range(5))]


def test_a_module_that_is_printed_inline_shows_its_caller():
    sharded = case("one module in two layouts")
    soft = next(node for node in sharded.program.root.nodes if node.name == "soft")
    shown = code_of(sharded).preview(soft)
    assert (shown.title, shown.form) == ("SharesAModule", Form.PRINTED)
    assert shown.why.startswith("soft has no forward of its own")


def test_an_operator_is_shown_as_a_function():
    args, pins = (torch.randn(4, 6),), {"inputs": ["[dp, tp]"]}
    shown = code_of(inferred(torch.argsort, args, MESH, {"dim": -1}, **pins)).preview()
    assert shown.original_text.endswith("return torch.argsort(input, dim=-1)")
    assert [line.mark for line in shown.generated].count("added") == 1


def test_generating_leaves_the_model_as_it_was():
    model = forwards.Counts()
    state, attributes = copy.deepcopy(model.state_dict()), dict(vars(model))
    assert inferred(model, (tokens(),), MESH, params=MEGATRON, **BATCH).code
    assert vars(model).keys() == attributes.keys() and model.training and model.norm.training
    torch.testing.assert_close(model.state_dict(), state)


def test_hostile_module_names_stay_text():
    tree = ast.parse(case("hostile names").code)
    strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    assert {f"{name}.weight" for name in HOSTILE} <= strings
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert names.isdisjoint({"SystemExit", "alert", "sys"})


def test_a_tensor_in_a_container_that_code_cannot_open_is_refused():
    sharded = inferred(lambda queue: queue[0] * 2, (collections.deque([tokens()]),), MESH)
    with pytest.raises(hp.PlanError, match="a deque with tensors in it"):
        sharded.code  # noqa: B018


def test_the_runtime_needs_only_itself_torch_and_the_standard_library():
    definitions, imports = library()
    known = {*definitions, *imports, *vars(settings), *dir(__import__("builtins"))}
    assert {name for each in definitions.values() for name in each.uses} <= known
    packages = {each.module.partition(".")[0] for each in imports.values()}
    assert packages - set(sys.stdlib_module_names) == {"torch"}


@pytest.mark.parametrize("options", [["--isolated"], ["--config", "pyproject.toml"]], ids=str)
def test_exported_files_pass_ruff(tmp_path, pytestconfig, options):
    # These have a name, or an edited line of the user's, that is longer than the project's limit.
    too_long = {"containers", "notebook cell", "hostile names"} if options[1:] else set()
    for number, name in enumerate(CASES.keys() - too_long):
        (tmp_path / f"file_{number}.py").write_text(code_of(case(name)).text_as_traced, "utf-8")
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", *options, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert done.returncode == 0, done.stdout
