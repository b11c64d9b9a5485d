"""The trainer and the step on the command line. The Python API gives the expected figures."""

import json
from pathlib import Path

import pytest

import hp_explore as hp
from hp_explore.cli.options import parse
from tests.cli.test_commands import PLAN, command, folder  # noqa: F401
from tests.support.models import tiny

# ruff: noqa: F811

PIPELINE = "format: 2\nmesh: [pp: 2]\npipeline: {axis: pp, starts: '2', microbatches: 2}\n"


@pytest.mark.parametrize(
    ("line", "recompute"),
    [
        ("check M P", None),
        ("check M P --recompute", ["layers"]),
        ("check --recompute M P", ["layers"]),
        ("check M --recompute P --json", ["layers"]),
        ("check M P --recompute attention", ["attention"]),
        ("check --recompute attention M P", ["attention"]),
        ("check --recompute=*.mlp M P --recompute pointwise", ["*.mlp", "pointwise"]),
        ("check --recompute M P --recompute=pointwise", ["layers", "pointwise"]),
    ],
)
def test_recompute_takes_a_word_only_if_no_positional_argument_needs_it(line, recompute):
    options = parse(line.split())
    assert (options.model, options.plan, options.recompute) == ("M", "P", recompute)


def test_check_estimates_the_plans_own_step_unless_a_flag_replaces_it(command):
    tiny("llama")[0].config.save_pretrained("llama")
    program = hp.trace("llama", batch=8, tokens=16)
    plan = hp.preset(program, hp.Mesh(dp=2), data="dp", recompute="layers", microbatches=2)
    plan.save("step.yaml")
    line, memories = "check llama step.yaml --batch 8 --tokens 16 --no-run", set()
    for flags, step, trainer in [
        ("", {}, "torch"),
        ("--recompute none", {"recompute": None}, "torch"),
        ("--microbatches 4 --loss-chunks 2", {"microbatches": 4, "loss_chunks": 2}, "torch"),
        ("--precision bf16 --trainer Megatron-LM", {"precision": "bf16"}, "megatron"),
    ]:
        found = json.loads(command(f"{line} --json {flags}")[1])["estimate"]
        cost = hp.infer(program, plan.replace(**step)).cost(trainer=trainer)
        assert (found["memory"], found["mfu"], found["trainer"]) == (cost.memory, cost.mfu, trainer)
        assert found["tokens_per_second"] == pytest.approx(8 * 16 / found["seconds"])
        assert (found["notes"], found["accuracy"]) == (list(cost.notes), cost.accuracy)
        memories.add(found["total_memory"])
    assert len(memories) == 4
    out = command(line)[1]
    assert "Step: 2 microbatches; recompute layers" in out
    assert "MFU" in out and "Tokens a second: " in out and "alibrated" in out


def test_an_export_has_the_step_and_the_trainer_of_the_flags(command):
    Path("plan.yaml").write_text(PIPELINE)
    flags = "--schedule zero-bubble --microbatches 4 --recompute --precision bf16"
    assert command(f"export MODEL plan.yaml -o out.yaml {flags}")[0] == 0
    plan = hp.Plan.load("out.yaml")
    assert (plan.pipeline.schedule, plan.microbatches) == ("zero_bubble", 4)
    assert (plan.recompute, plan.precision.compute) == (("layers",), "bfloat16")
    assert "nanotron" in command("export MODEL plan.yaml -f notebook -o - --trainer nanotron")[1]


@pytest.mark.parametrize(
    "flags",
    ["--mesh tp=2 --recompute", "--pins plan.yaml --microbatches 2 --precision bf16 --recompute"],
)
def test_search_saves_the_step_and_check_gives_the_same_estimate(command, flags):
    status, out, _ = command(f"search MODEL {flags} --trainer megatron -o best.yaml --json")
    estimates = [each["estimate"] for each in json.loads(out)["plans"]]
    assert status == 0 and estimates == sorted(estimates, key=lambda each: each["seconds"])
    plan = hp.Plan.load("best.yaml")
    assert (plan.recompute, plan.microbatches) == (("layers",), 2 if "pins" in flags else 1)
    checked = command("check MODEL best.yaml --trainer megatron --no-run --json")[1]
    assert json.loads(checked)["estimate"] == estimates[0]


def test_diff_shows_the_step_and_how_far_to_trust_its_estimates(command):
    Path("other.yaml").write_text(PLAN + "microbatches: 4\n")
    status, out, _ = command("diff plan.yaml other.yaml --model MODEL --trainer fsdp")
    rows = [line.split() for line in out.splitlines()]
    assert status == 1 and ["microbatches", "-", "4"] in rows
    assert "MFU" in out and out.count("alibrated") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check MODEL plan.yaml --trainer megatorn", "Did you mean 'megatron'"),
        ("report MODEL plan.yaml --trainer deepspeed", "There is no trainer"),
        ("check MODEL plan.yaml --microbatches 32", "Use microbatches=1, 2, 4 or 8"),
        ("check MODEL plan.yaml --microbatches 0", "at least 1"),
        ("check MODEL plan.yaml --schedule gpipe", "this plan has none"),
        ("check MODEL stages.yaml --schedule interleaved", "List 3 modules"),
        ("check MODEL stages.yaml --schedule dualpipe", "choose from gpipe"),
        ("check MODEL plan.yaml --precision int4", "choose from bf16"),
        ("check MODEL plan.yaml --recompute atention", "Did you mean 'attention'"),
        ("check --recompute MODEL plan.yaml --bach 4", "unrecognized arguments: --bach 4"),
        ("search MODEL --devices 2 --microbatches 2", "--microbatches changes a plan's step"),
        ("diff plan.yaml plan.yaml --precision bf16", "give --model"),
    ],
)
def test_a_mistake_in_the_step_gets_a_message(command, line, message):
    Path("stages.yaml").write_text(PIPELINE)
    status, out, err = command(line)
    assert (status, out) == (2, "") and message in err
