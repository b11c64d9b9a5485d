import errno
import json
import os
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import yaml

import hp_explore as hp
from hp_explore.plan.files import KEYS, plan_from_text, plan_to_text

SAVED = Path(__file__).parent / "saved"
SCHEMA = json.loads(resources.files("hp_explore.plan").joinpath("plan.schema.json").read_text())

EVERY_SECTION = hp.Plan(
    hp.Mesh(pp=2, dp=2, tp=4),
    inputs={"input_ids": "[dp, _]"},
    outputs=["[dp, _, tp]", None],
    params={
        "*.weight": "[dp, _]",
        "model.layers.*.self_attn.{k,v}_proj.weight": "[tp/2, _]",
        "model.layers.*.mlp.gate_up_proj.weight": "[2*tp, _]",
        "model.layers.0.qkv.weight": "[(4096+1024+1024)*tp*dp, _]",
    },
    params_used={"lm_head.weight": "[tp, _]"},
    grads={"lm_head.weight": "[tp*dp, _]"},
    optimizer={"lm_head.weight": "[tp*dp, _]"},
    module_inputs={"model.layers.*.mlp": {0: "[dp, _, _]", "mask": "[]"}},
    module_outputs={"model.layers.*.mlp": {0: "[dp, _, _] sum(tp)"}},
    values={"model.layers.*.self_attn:view#2": "[dp, _, tp, _]"},
    pipeline={"axis": "pp", "starts": ["model.layers.16"], "microbatches": 8},
    module_overrides=[
        {
            "fqn": "*.input_layernorm",
            "module_type": "LlamaRMSNorm",
            "factory": "my_kernels.make_norm",
        }
    ],
    injections=[
        {
            "fqns": ["model.layers.0.mlp", "model.layers.1.mlp"],
            "local_compute_fn": "my_kernels.fused_mlp",
            "inner_wrapper": "my_kernels.timed",
        }
    ],
    model={
        "name": "LlamaForCausalLM",
        "parameters": 8030261248,
        "inputs": {"input_ids": "int64[8,4096]"},
    },
)
TYPED_BY_HAND = hp.Plan(
    hp.Mesh(on=2, y=4),
    inputs=["[on, _, _]", None],
    outputs=["[on, _, _] sum(y)"],
    params={
        "*.up.weight": "[2*y, _]",
        "{gate, other}.weight": "[2*y, _]",
        "*.down.weight": "[_, y]",
        "0.bias": "[(4+2+2)*y%2]",
    },
    module_outputs={"mlp": {0: "[on, _, _] sum(y)"}, "*": {"logits": "[on*y]"}},
    injections=[{"match": ["*.mlp", "0"], "local_compute_fn": "my_kernels.mlp"}],
)
WITH_A_STEP = EVERY_SECTION.replace(
    module_inputs={"model.layers.*.mlp": {"mask": "[]", 0: "[dp, _, _]"}},
    pipeline={
        "axis": "pp",
        "starts": ["model.layers.8", "model.layers.16", "model.layers.24"],
        "microbatches": 8,
        "schedule": "interleaved",
    },
    recompute=["attention", "*.mlp"],
    precision={"compute": "bf16", "reduce": "bf16"},
    loss_chunks=4,
    rules={"mine::total": "i j -> i j | whole(j)"},
    model={"inputs": {"input_ids": "int64[8,4096]", "attention_mask": "int64[8,4096]"}},
)
ACCUMULATING = hp.Plan(
    hp.Mesh(b=2, a=1, ranks=[1, 0]), microbatches=4, recompute=["true"], precision="fp8"
)


@pytest.mark.parametrize("name", ["every_section.yaml", "every_section.json"])
def test_format_1_files_open_whole(name):
    loaded = hp.Plan.load(SAVED / name)
    assert (loaded, loaded.model) == (EVERY_SECTION, EVERY_SECTION.model)


def test_a_format_1_file_keeps_its_rules_and_any_count_of_microbatches():
    text = "format: 1\nmesh: {tp: 2, pp: 2}\npipeline: {axis: pp, starts: b, microbatches: 33}\n"
    plan = plan_from_text(text + "rules: {'mine::f': 'i j -> i j'}\n")
    assert (list(plan.mesh.shape), plan.microbatches) == (["tp", "pp"], 33)
    assert plan.rules == {"mine::f": "i j -> i j"}


@pytest.mark.parametrize("name", ["format_2.yaml", "format_2.json"])
def test_format_2_files_are_read_and_written_as_they_always_were(name):
    loaded = hp.Plan.load(SAVED / name)
    assert (loaded, loaded.model) == (WITH_A_STEP, WITH_A_STEP.model)
    assert plan_to_text(WITH_A_STEP, name) == (SAVED / name).read_text()


@pytest.mark.parametrize("plan", [WITH_A_STEP, TYPED_BY_HAND, ACCUMULATING], ids=range(3))
def test_sorting_a_files_keys_leaves_the_plan_as_it_is(plan):
    data = yaml.safe_load(plan_to_text(plan))
    for text, name in (
        (yaml.safe_dump(data), "a.yaml"),
        (json.dumps(data, sort_keys=True), "a.json"),
    ):
        loaded = plan_from_text(text, name)
        assert (loaded, loaded.model) == (plan, plan.model)


def test_format_2_typed_by_hand_means_what_it_says():
    step = {"microbatches": 4, "recompute": "layers", "precision": {"compute": "bf16", "fp8": True}}
    assert hp.Plan.load(SAVED / "format_2_typed_by_hand.yaml") == TYPED_BY_HAND.replace(**step)


@pytest.mark.parametrize(
    "entries", [("b: [dp]", "a: [_]"), ("b*: [dp]", "'*': [dp]")], ids=["names", "one layout"]
)
def test_a_plain_mapping_is_read_in_format_2_where_its_order_cannot_matter(entries):
    one, other = (
        plan_from_text(f"format: 2\nmesh: {{dp: 2}}\nparams: {{{', '.join(each)}}}")
        for each in (entries, entries[::-1])
    )
    assert one == other and len(one.params) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mesh: {tp: 2, dp: 4}", r"line 2: mesh: The order .* mesh: \[tp: 2, dp: 4\]"),
        ("mesh: [tp:2, dp:4]", "space after the colon"),
        ("mesh: [tp: 2, dp:4]", "space after the colon"),
        ("mesh: [tp: 2, tp: 4]", "'tp' is repeated"),
        ("mesh: [2, 4]", r"as in \[dp: 2, tp: 4\]"),
        ("mesh:\n- tp: 2\n- dp: 0", r"line 4: mesh\['dp'\]: Expected a whole"),
        ("params:\n  b.*: [dp]\n  a: [_]", r"line 3: params: The last pattern .* - 'b.\*': "),
        ("params:\n- a: [dp]\n  b: [dp]", r"line 4: params\[0\]: .* a dash of its own"),
        ("params:\n- a: [dp]\n- b: [pd]", r"line 5: params\['b'\]: .*Did you mean 'dp'"),
        ("inputs:\n- a: [dp]\n- [dp]", r"line 5: inputs\[1\]: Each entry"),
        ("module_inputs:\n- m: {0: [dp], x: [_]}", r"line 4: module_inputs\['m'\]: A tensor"),
        ("module_inputs:\n- m:\n  - 0: [dp]\n  - x: [pd]", r"line 6: .*\['m'\]\['x'\]"),
        ("precision: {compute: bf16, fp8: maybe}", "Expected true or false"),
    ],
)
def test_a_mistake_in_format_2_says_how_to_write_it(text, message):
    mesh = "" if text.startswith("mesh") else "mesh: [dp: 2]\n"
    with pytest.raises(hp.PlanError, match=message):
        plan_from_text(f"format: 2\n{mesh}{text}")


@pytest.mark.parametrize(
    "saved_as",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", " \t\n").encode(),
        lambda text: text.replace("\n  on", "\n\ton").replace("\n  y", "\n\ty").encode(),
        lambda text: f"---\n{text}...\n".encode(),
        lambda text: text.replace("format: 1", "").rstrip().encode(),
    ],
    ids=["plain", "bom", "crlf", "utf-16", "trailing", "tabs", "markers", "no-format"],
)
def test_a_file_typed_by_hand_means_what_it_says(saved_as):
    text = (SAVED / "typed_by_hand.yaml").read_text()
    assert plan_from_text(saved_as(text)) == TYPED_BY_HAND


@pytest.mark.parametrize("name", ["plan.yaml", "plan.json"])
def test_any_name_and_rank_order_comes_back(name):
    names = ["<img src=x onerror=alert(1)>", "a\"b'\n# c: d", "None", "null", "", "<<", "é\x85\t"]
    names += ["a:", "x" * 2000, "1e3", "\ud800", "a[1]"]
    plan = hp.Plan(
        hp.Mesh(no=2, größe=1, ranks=[7, 3]),
        params=dict.fromkeys(names, "[no]"),
        injections=[{"match": names, "inner_wrapper": "a.b"}],
    )
    text = plan_to_text(plan, name)
    assert plan_from_text(text, name) == plan
    entries = (json.loads if "json" in name else yaml.safe_load)(text)["params"]
    assert entries == [{each: "[no]"} for each in names]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parms: {}", r"line 2: parms: There is no such key. Did you mean 'params'"),
        ("params:\n  a: [dp]\n  b: [pd]", r"line 4: params\['b'\]: .*Did you mean 'dp'"),
        ("params:\n  a: [dp]\n  a: [_]", r"line 4: params\['a'\] is repeated from line 3"),
        ("mesh: {tp: 2}", r"line 2: mesh is repeated"),
        ("format: 3\nnovelty: 1", r"line 2: format: This file has format 3.*Upgrade"),
        ("outputs: [dp, _]", r"line 2: outputs: .*two pairs of brackets"),
        ("params:\n  a:", r"line 3: params\['a'\]: A layout is text"),
        ("params:\n  a: [dp\n  b: [dp]", r"line 4: This is not valid YAML.*from line 3"),
        ("pipeline: {axis: dp, starts: a, microbatches: 2.5}", r"\['microbatches'\]: Expected a"),
        ("params:\n\ta: [dp]\n  b: [dp]", r"Line 3 has a tab"),
        ("params:\xa0x\ngrads: {}", r"Line 2 has a no-break space"),
        ("model: !!python/object/apply:print [hello]", r"line 2: The tag .* is not read"),
        ("---\nmesh: {dp: 2}", r"expected a single document"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_key(text, message):
    with pytest.raises(hp.PlanError, match=rf"^mine\.yaml.*{message}"):
        plan_from_text(f"mesh: {{dp: 2}}\n{text}", "mine.yaml")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "format: 1", "'mesh' is missing"),
        ("a.yaml", "# nothing yet\n", "It is empty"),
        ("a.json", "\n", "It is empty"),
        ("a.yaml", "```yaml\nmesh: {dp: 2}\n```", "Markdown fence"),
        ("a.yaml", "mesh: {dp:2, tp:4}", "space after the colon"),
        ("a.yaml", "mesh: {dp: 0}", r"mesh\['dp'\]: Expected a whole number of at least 1"),
        ("a.yaml", "# café\nmesh: {dp: 2}".encode("cp1252"), "save it as UTF-8"),
        ("a.json", '{"mesh": {"dp": 2, "dp": 4}}', "'dp' is repeated"),
        ("a.json", '{"mesh": {"dp": 2},\n}', "line 2: .*trailing commas"),
        ("a.json", '{"mesh": {"dp": true}}', "whole number"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(name, text, message):
    with pytest.raises(hp.PlanError, match=message):
        plan_from_text(text, name)


BRACES = [f"n{n}" + "{a,b}" * 12 for n in range(200)]
LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("a.yaml", LAUGHS, "aliases expand past"),
        ("a.yaml", "a: &a [*a]", "nested deeper"),
        ("a.yaml", "[" * 100_000, "nested deeper"),
        ("a.json", "[" * 100_000, "nested deeper"),
        ("a.yaml", "#" * 2_000_001, "larger than the limit"),
        ("a.yaml", "mesh: {a: 99999999, b: 99999999}", "more devices than the limit"),
        ("a.yaml", "mesh: {a: 2}\nparams:\n" + "".join(f"  {b}: []\n" for b in BRACES), "200,000"),
        ("a.json", json.dumps({"mesh": {"a": 2}, "injections": [{"match": BRACES}]}), "200,000"),
    ],
    ids=range(8),
)
def test_a_file_past_a_limit_is_refused(name, text, limit):
    with pytest.raises(hp.PlanError, match=limit):
        plan_from_text(text, name)


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    TYPED_BY_HAND.save(tmp_path / "plan.yaml")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*plan\.yaml"):
        EVERY_SECTION.save(tmp_path / "plan.yaml")
    assert os.listdir(tmp_path) == ["plan.yaml"]
    assert hp.Plan.load(tmp_path / "plan.yaml") == TYPED_BY_HAND


def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    (tmp_path / "real.yaml").touch(mode=0o600)
    (tmp_path / "link.yaml").symlink_to("real.yaml")
    TYPED_BY_HAND.save(tmp_path / "link.yaml")
    assert hp.Plan.load(tmp_path / "real.yaml") == TYPED_BY_HAND
    assert (tmp_path / "real.yaml").stat().st_mode & 0o777 == 0o600


def test_the_schema_has_the_loaders_keys_and_accepts_what_is_saved():
    assert tuple(SCHEMA["properties"]) == KEYS
    for plan in (WITH_A_STEP, TYPED_BY_HAND, ACCUMULATING):
        jsonschema.validate(yaml.safe_load(plan_to_text(plan)), SCHEMA)
    jsonschema.validate(json.loads((SAVED / "every_section.json").read_text()), SCHEMA)


@pytest.mark.parametrize(
    "mistake",
    [
        {"format": 3},
        {"format": 2, "mesh": {"dp": 2, "tp": 2}},
        {"mesh": [{"dp": 2, "tp": 2}]},
        {"mesh": [{"dp": 0}]},
        {"params": [{"w": "dp"}]},
        {"microbatches": 0},
        {"recompute": [{}]},
        {"precision": "int4"},
        {"precision": {"stored": "fp32"}},
        {"loss_chunks": "many"},
        {"pipeline": {"axis": "dp", "starts": "a", "schedule": "dualpipe"}},
        {"parms": {}},
        {"mesh": {"dp": 0}},
        {"params": {"w": "dp"}},
        {"pipeline": {"starts": []}},
        {"model": {"size": 1}},
        {"injections": [{"match": "a", "factory": "a.b"}]},
        {"module_overrides": [{"match": "a", "fqn": "a", "factory": "a.b"}]},
    ],
)
def test_the_schema_and_the_loader_reject_the_same_mistakes(mistake):
    data = {"mesh": {"dp": 2}} | mistake
    assert not jsonschema.Draft202012Validator(SCHEMA).is_valid(data)
    with pytest.raises(hp.PlanError):
        plan_from_text(json.dumps(data), "plan.json")
