"""Exported files of unmodified transformers models."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

import hp_explore as hp
from hp_explore.codegen.emit.listing import Form
from tests.support.exported import Export, close, code_of, cut, forms_of, refused
from tests.support.gloo import on_workers, succeeded
from tests.support.models import BATCH, TOKENS, VOCABULARY, tiny, tiny_program

GRID, TENSOR = {"dp": 2, "tp": 2}, {"data": "dp", "tensor": "tp"}
PLANS = {
    "tensor": (GRID, TENSOR),
    "sequence, ZeRO 3": (GRID, TENSOR | {"sequence": True, "zero": 3}),
    "context": ({"dp": 2, "cp": 2}, {"data": "dp", "context": "cp"}),
    "expert": ({"ep": 4}, {"expert": "ep"}),
    "pipeline": ({"pp": 2, "tp": 2}, {"pipeline": "pp", "tensor": "tp", "microbatches": 2}),
}


@functools.cache
def sharded(family, plan):
    (mesh, roles), program = PLANS[plan], tiny_program(family)
    return hp.infer(program, hp.preset(program, hp.Mesh(**mesh), **roles))


def call(batch, tokens):
    return (), {"input_ids": torch.randint(3, VOCABULARY, (batch, tokens)), "use_cache": False}


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("llama", ["model.layers.1.self_attn", "model.layers.1.mlp"]),
        ("gpt2", ["transformer.h.1.attn", "transformer.h.1.mlp"]),
    ],
)
def test_attention_and_mlp_keep_their_own_source(family, modules):
    forms = forms_of(sharded(family, "tensor"))
    inside = {name: form for name, form in forms.items() if name.startswith(tuple(modules))}
    assert inside.keys() > set(modules)
    assert set(inside.values()) <= {Form.UNTOUCHED, Form.EDITED}


def test_a_cache_is_named_as_the_reason_for_printing():
    model, inputs = tiny("llama")
    program = hp.trace(model, (), inputs | {"use_cache": True})
    code = code_of(hp.infer(program, hp.preset(program, hp.Mesh(tp=2), tensor="tp")))
    assert code.preview().form is Form.PRINTED
    assert "use_cache=False" in code.preview().why
    compile(code.text_as_traced, "parallel.py", "exec")


def test_exported_files_pass_ruff(tmp_path):
    for family, plan in [("llama", plan) for plan in PLANS if plan != "expert"] + [
        ("gpt2", "tensor"),
        ("mixtral", "expert"),
    ]:
        text = code_of(sharded(family, plan)).text_as_traced
        (tmp_path / f"{family}_{plan[:6]}.py").write_text(text, "utf-8")
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", "--isolated", "."]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout


def at_other_sizes(family):
    export, calls = Export(sharded(family, "tensor"), other_sizes=True), [call(2, 5), call(6, 16)]
    return lambda rank: export.check(rank, export.example, *calls)


def deep_and_padded():
    """Sizes are checked on its first layer alone, and its loop over the layers is printed."""

    def padded(batch, tokens):
        mask = (torch.arange(tokens) < tokens - torch.randint(1, 4, (batch, 1))).long()
        return (), call(batch, tokens)[1] | {"attention_mask": mask}

    program = hp.trace(tiny("llama", num_hidden_layers=6)[0], *padded(4, 24))
    plan = hp.preset(program, hp.Mesh(**GRID), **TENSOR)
    export, others = (
        Export(hp.infer(program, plan), other_sizes=True),
        [padded(6, 30), padded(2, 16)],
    )
    return lambda rank: export.check(rank, export.example, *others)


def long_context_at_other_sizes(attention):
    def labelled(batch, tokens):
        _, given = call(batch, tokens)
        return (), given | {"labels": given["input_ids"].clone()}

    program, mesh = hp.trace(tiny("llama")[0], *labelled(4, 8)), hp.Mesh(dp=2, cp=2)
    plan = hp.preset(program, mesh, data="dp", context="cp", attention=attention)
    export, other = Export(hp.infer(program, plan), other_sizes=True), labelled(6, 16)
    return lambda rank: export.check(rank, export.example, other)


def sends_tokens_by_all_to_all():
    export = Export(sharded("mixtral", "expert"))

    def run(rank):
        export.check(rank)
        (file, model), kinds = export.parallelized(), []
        issue = file.issue
        file.issue = lambda kind, *args, **how: (kinds.append(kind), issue(kind, *args, **how))
        model(**export.shards(rank)[1])
        assert kinds.count("all_to_all") == 2 * model.config.num_hidden_layers
        assert len(model.model.layers[0].mlp.experts.down_proj) == 1

    return run


def runs_on_a_torch_schedule(schedule):
    export = Export(sharded("llama", "pipeline"), other_sizes=True)
    weights = torch.randn(BATCH, TOKENS, VOCABULARY)

    def loss(logits, target):
        return (logits * target).sum()

    def run(rank):
        whole, (file, model) = copy.deepcopy(export.model), export.parallelized()
        inputs, is_last = export.example[1], file.MESH.here["pp"] == 1
        want = whole(**inputs).logits
        (2 * loss(want, weights)).backward()
        with refused("Stages share a weight", RuntimeError):
            file.pipeline_stage(model).submod(**inputs)
        steps = schedule(file.pipeline_stage(model), 2, loss_fn=loss, scale_grads=False)
        target = {"target": cut(weights, export.outputs[0], rank)} if is_last else {}
        for _ in range(2):
            with file.accumulating(model):
                got = steps.step(**inputs, **target)
        export.check_gradients(rank, model, whole)
        assert model.model.layers[not is_last].mlp.up_proj.weight.numel() == 0
        if is_last:
            close(got, cut(want, export.outputs[0], rank), "logits")

    return run


JOBS = {
    "a deep llama, padded, at other sizes": deep_and_padded,
    "gpt2 at other sizes": lambda: at_other_sizes("gpt2"),
    "llama, sequence parallel with ZeRO 3": lambda: (
        Export(sharded("llama", "sequence, ZeRO 3")).check
    ),
    "llama, Ulysses": lambda: long_context_at_other_sizes("ulysses"),
    "llama, ring attention": lambda: long_context_at_other_sizes("ring"),
    "llama, all-gathered keys": lambda: long_context_at_other_sizes("all_gather"),
    "experts get their tokens by all-to-all": sends_tokens_by_all_to_all,
    "two stages under GPipe": lambda: runs_on_a_torch_schedule(ScheduleGPipe),
    "two stages under 1F1B": lambda: runs_on_a_torch_schedule(Schedule1F1B),
}


@pytest.fixture(scope="module")
def results():
    return on_workers(4, {name: make() for name, make in JOBS.items()})


@pytest.mark.parametrize("name", JOBS)
def test_on_four_ranks(results, name):
    succeeded(results[name])
