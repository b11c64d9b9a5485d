"""The exported notebook rebuilds its program, whatever that was made of, and runs to the end."""

import nbclient
import nbformat
import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.exporters.notebook.reproduce import IMPORTS
from tests.support.models import tiny
from tests.support.small_models import HOSTILE, Stack, hostile_model

MESH = hp.Mesh(dp=2, tp=2)
SCALE = 3


def exported(sharded, folder):
    sharded.export(folder / "plan.ipynb")
    notebook = nbformat.read(folder / "plan.ipynb", as_version=4)
    nbformat.validate(notebook)
    return notebook


def test_the_notebook_runs_in_a_fresh_kernel_and_names_stay_text(tmp_path):
    model, args = hostile_model()
    # A class that no kernel could import, as if defined in a cell, and with a hostile name too.
    model.__class__ = type(HOSTILE[0], (nn.Sequential,), {"__module__": "__main__"})
    program = hp.trace(model, args)
    notebook = exported(
        hp.infer(program, hp.preset(program, MESH, data="dp", tensor="tp")), tmp_path
    )
    nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pictures = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert "4 ranks match the unsharded result and gradients" in pictures
    assert "<svg" in pictures and "&lt;img src=x" in pictures and "<img src=x" not in pictures
    assert not any("<" in cell.source for cell in notebook.cells if cell.cell_type == "markdown")


def gated(x, y):
    return (x @ y).relu()


def with_a_global(x):
    return x * SCALE


def from_a_folder(folder):
    tiny("llama")[0].config.save_pretrained(folder)
    return hp.trace(str(folder), batch=2, tokens=6)


def changed_after_loading(folder):
    model, inputs = tiny("llama")
    model.model.layers[0].mlp.act_fn = nn.Tanh()
    return hp.trace(model, (), inputs)


def with_a_padding_mask(folder):
    mask = torch.ones(4, 80).long().tril(60)
    return hp.trace(torch.where, (mask.bool(), torch.randn(4, 80), -torch.inf))


@pytest.mark.parametrize(
    ("make", "written"),
    [
        (lambda _: hp.trace(torch.argsort, torch.randn(4, 6), {"dim": -1}), "= torch.argsort"),
        (lambda _: hp.trace(gated, (torch.randn(4, 6), torch.randn(6, 2))), "def gated(x, y):"),
        (lambda _: hp.trace(with_a_global, torch.randn(4)), "pickled"),
        (lambda _: hp.trace(Stack(width=256), torch.randn(2, 2, 256)), "weights are left out"),
        (lambda _: hp.trace(*(lambda m, i: (m, (), i))(*tiny("llama"))), '"LlamaConfig"'),
        (from_a_folder, 'program = hp.trace("'),
        (changed_after_loading, "pickled"),
        (with_a_padding_mask, "model, args, kwargs ="),
    ],
)
def test_the_model_is_rebuilt_in_the_plainest_faithful_way(make, written, tmp_path):
    program = make(tmp_path)
    first, value = next(iter(program.inputs.items()))
    plan = hp.Plan(MESH, inputs={first: ["dp", *[None] * (value.type.ndim - 1)]})
    cells = exported(hp.infer(program, plan), tmp_path).cells
    imports, model, planning = [cell.source for cell in cells if cell.cell_type == "code"][:3]
    assert imports == IMPORTS and written in model and len(model) < 200_000
    namespace = {"__name__": "__main__"}
    exec(f"{imports}\n{model}\n{planning}", namespace)
    assert namespace["plan"] == plan
    assert [(call.op.name, call.op.results) for call in namespace["program"].calls] == [
        (call.op.name, call.op.results) for call in program.calls
    ]


def test_the_notebook_runs_no_source_rule_unasked(tmp_path, capsys):
    plan = hp.Plan(MESH, injections=[{"match": "*.up", "local_compute_fn": "absent.kernel"}])
    sharded = hp.infer(hp.trace(Stack(), torch.randn(2, 2, 8)), plan)
    (check,) = [cell.source for cell in exported(sharded, tmp_path).cells if ".run(" in cell.source]
    exec(check, {"hp": hp, "sharded": sharded})
    assert "Not checked: Running this plan imports" in capsys.readouterr().out
