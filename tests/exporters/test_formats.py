"""The formats that need no workers: what they hold, and that names in them stay text."""

import ast
import json
import os
import runpy
import subprocess
import sys

import pytest
import torch
import yaml

import hp_explore as hp
from hp_explore.exporters import FORMATS, ExportError
from tests.support.models import tiny, tiny_program
from tests.support.small_models import HOSTILE, Stack, hostile_model

MESH = hp.Mesh(dp=2, tp=2)

ON_JAX_DEVICES = """
import json, runpy, sys
exported, shapes = runpy.run_path(sys.argv[1]), json.loads(sys.argv[2])
held = {
    name: {
        device.id: [list(range(size)[cut]) for size, cut in zip(shapes[name], cuts)]
        for device, cuts in sharding.devices_indices_map(tuple(shapes[name])).items()
    }
    for name, sharding in exported["shardings"](exported["make_mesh"]()).items()
}
print(json.dumps(held))
"""


def by_preset(program, mesh=MESH, **roles):
    return hp.infer(program, hp.preset(program, mesh, data="dp", tensor="tp", **roles))


@pytest.fixture(scope="module")
def hostile():
    return by_preset(hp.trace(*hostile_model()))


@pytest.mark.parametrize(
    ("file", "format"), [("a.yaml", None), ("a.YML", None), ("a.json", None), ("a.json", "plan")]
)
def test_an_exported_plan_loads_back_and_names_its_model(hostile, file, format, tmp_path):
    hostile.export(tmp_path / file, format)
    loaded = hp.Plan.load(tmp_path / file)
    assert loaded == hostile.plan
    assert (loaded.model.name, loaded.model.shape("input")) == ("Sequential", (4, 8))


def test_a_python_file_is_the_generated_code(hostile, tmp_path):
    hostile.export(tmp_path / "parallel.py")
    assert (tmp_path / "parallel.py").read_text() == hostile.code


@pytest.mark.parametrize(
    ("file", "format", "message"),
    [("a.txt", None, "does not tell the format"), ("a.py", "Torch", "Did you mean 'torch'")],
)
def test_an_unknown_format_lists_the_known_ones(hostile, file, format, message, tmp_path):
    with pytest.raises(hp.PlanError, match=message) as caught:
        hostile.export(tmp_path / file, format)
    assert all(name in str(caught.value) for name in FORMATS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["python", "torch", "jax"])
def test_a_hostile_name_stays_a_string_in_code(hostile, format, tmp_path):
    file = tmp_path / "exported.py"
    hostile.export(file, format)
    nodes = list(ast.walk(ast.parse(file.read_text())))
    assert not {"SystemExit", "alert"} & {node.id for node in nodes if isinstance(node, ast.Name)}
    assert any(HOSTILE[0] in str(node.value) for node in nodes if isinstance(node, ast.Constant))


@pytest.mark.parametrize("format", ["torch", "jax"])
@pytest.mark.parametrize("roles", [{}, {"sequence": True, "zero": 3}])
def test_exported_code_passes_ruff(format, roles, tmp_path):
    model, inputs = tiny("llama", vocab_size=68)
    by_preset(hp.trace(model, (), inputs), **roles).export(tmp_path / "exported.py", format)
    rules = ["--isolated", "--line-length=100", "--select=E,W,F,I,B,UP"]
    command = [sys.executable, "-m", "ruff", "check", *rules, "exported.py"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_jax_puts_the_same_elements_on_each_device(tmp_path):
    program = hp.trace(Stack(), torch.randn(4, 4, 8))
    params = {"*.up.weight": "[tp*dp, _]", "*.down.weight": "[tp, dp]", "*.up.bias": "[dp*tp]"}
    mesh = hp.Mesh(dp=2, tp=2, ranks=[2, 0, 3, 1])
    sharded = hp.infer(program, hp.Plan(mesh, params=params))
    sharded.export(tmp_path / "specs.py", "jax")
    shapes = {name: value.type.shape for name, value in program.params.items()}
    printed = subprocess.check_output(
        [sys.executable, "-c", ON_JAX_DEVICES, tmp_path / "specs.py", json.dumps(shapes)],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
    )
    assert json.loads(printed) == {
        name: {str(r): list(map(list, layout.indices(shapes[name], r))) for r in mesh.ranks}
        for name, layout in sharded.params.items()
    }


def test_jax_has_no_uneven_shards(tmp_path):
    with pytest.raises(ExportError, match=r"embed_tokens.weight: .* unevenly"):
        by_preset(tiny_program("llama")).export(tmp_path / "specs.py", "jax")


def test_tensor_maps_count_axes_from_the_right(tmp_path):
    program = hp.trace(torch.matmul, (torch.randn(8, 16), torch.randn(16, 32)))
    plan = hp.Plan(hp.Mesh(dp=2, tp=4), inputs=["[dp, tp]", "[tp, _]"])
    hp.infer(program, plan).export(tmp_path / "maps.yaml", "tensor-maps")
    assert yaml.safe_load((tmp_path / "maps.yaml").read_text()) == {
        "mesh_shape": [2, 4],
        "alias_name": ["dp", "tp"],
        "inputs": {"input": {"tensor_map": [1, 0]}, "other": {"tensor_map": [0, -1]}},
        "params": {},
        "outputs": {"0": {"tensor_map": [1, -1], "partial": {"tp": "sum"}}},
    }


def test_a_hostile_name_stays_a_key_in_tensor_maps(hostile, tmp_path):
    hostile.export(tmp_path / "maps.yaml", "tensor-maps")
    params = yaml.safe_load((tmp_path / "maps.yaml").read_text())["params"]
    assert params.keys() == hostile.params.keys()


def test_plan_overrides_give_a_megatron_block_one_entry(tmp_path):
    model, inputs = tiny("llama", vocab_size=68)
    by_preset(hp.trace(model, (), inputs)).export(tmp_path / "overrides.yaml", "hyperparallel")
    entries = yaml.safe_load((tmp_path / "overrides.yaml").read_text())["plan_overrides"]
    # With its templates off, HyperParallel skips a glob.
    assert {entry["match"] for entry in entries} <= {name for name, _ in model.named_modules()}
    assert {
        "match": "model.layers.1.mlp",
        "params": {
            "gate_proj.weight": {"tp": "shard(0)"},
            "up_proj.weight": {"tp": "shard(0)"},
            "down_proj.weight": {"tp": "shard(1)"},
        },
        "in_src": {"x": {"tp": "replicate"}},
        "in_dst": {"x": {"tp": "replicate"}},
        "out_src": {"output": {"tp": "partial"}},
        "out_dst": {"output": {"tp": "replicate"}},
    } in entries


def qwen3():
    model, inputs = tiny("qwen3", vocab_size=68)
    return by_preset(hp.trace(model, (), inputs))


def sequence_parallel():
    sharded = by_preset(hp.trace(Stack(), torch.randn(4, 4, 8)), sequence=True)
    return hp.infer(sharded.program, sharded.plan.replace(inputs=["[dp, tp, _]"]))


def injected():
    sharded = by_preset(hp.trace(Stack(), torch.randn(4, 4, 8)))
    rules = [
        {"match": "layers.*.up", "local_compute_fn": "kernels.linear"},
        {"match": "layers.*.norm", "inner_wrapper": "kernels.timed"},
    ]
    return hp.infer(sharded.program, sharded.plan.replace(injections=rules))


@pytest.mark.parametrize(
    "make", [qwen3, sequence_parallel, injected, lambda: by_preset(hp.trace(*hostile_model()))]
)
def test_plan_overrides_import_as_the_same_layouts_and_collectives(make, tmp_path):
    def forward(sharded):
        return [(c.kind, c.axes, c.bytes) for c in sharded.collectives if c.phase == "forward"]

    original = make()
    original.export(tmp_path / "overrides.yaml", "hyperparallel")
    plan = hp.import_plan(original.program, tmp_path / "overrides.yaml", mesh=MESH)
    again = hp.infer(original.program, plan)
    assert (again.params, again.outputs) == (original.params, original.outputs)
    assert forward(again) == forward(original)
    assert set(plan.injections) == set(original.plan.injections)


@pytest.mark.parametrize(
    ("make", "flags"),
    [(qwen3, "false, loss_parallel: true"), (sequence_parallel, "true, loss_parallel: false")],
)
def test_plan_overrides_name_the_settings_that_fit_the_templates(make, flags, tmp_path):
    make().export(tmp_path / "overrides.yaml", "hyperparallel")
    expected = f"accelerator: {{tp_size: 2, sequence_parallel: {flags}}}"
    assert expected in (tmp_path / "overrides.yaml").read_text()


class StoredHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)
        self.heads, self.head_size = 4, 4

    def forward(self, x):
        heads = self.up(x).view(-1, self.heads, self.head_size)
        return self.down(heads.softmax(-1).flatten(1))


def test_a_stored_head_count_is_divided_and_the_root_s_parameters_are_named(tmp_path):
    class Scaled(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x) * self.scale

    model = Scaled(StoredHeads())
    model.scale = torch.nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match="none declares scale"):
        by_preset(hp.trace(model, torch.randn(4, 8))).export(tmp_path / "o.yaml", "hyperparallel")
    entries = yaml.safe_load((tmp_path / "o.yaml").read_text())["plan_overrides"]
    assert [(x["match"], x["tp_divide_attrs"]) for x in entries if "tp_divide_attrs" in x] == [
        ("0", ["heads"])
    ]


def test_a_tp_plan_says_that_it_cannot_accumulate_or_take_labels(tmp_path):
    sharded = qwen3()
    with pytest.warns(UserWarning, match=r"(?s)Do not accumulate.*q_norm.*fails on labels="):
        sharded.export(tmp_path / "config.json", "transformers")
    accumulating = hp.infer(sharded.program, sharded.plan.replace(microbatches=2))
    with pytest.raises(ExportError, match="count earlier microbatches again"):
        accumulating.export(tmp_path / "config.json", "transformers")


def test_a_tp_plan_turns_off_the_stock_rules_that_it_does_not_want(tmp_path):
    params = {"*.{gate,up}_proj.weight": "[tp, _]", "*.down_proj.weight": "[_, tp]"}
    original = hp.infer(tiny_program("llama"), hp.Plan(hp.Mesh(tp=2), params=params))
    original.export(tmp_path / "config.json", "transformers")
    rules = json.loads((tmp_path / "config.json").read_text())["tp_plan"]
    assert rules["model.layers.*.self_attn.q_proj"] == rules["lm_head"] == "replicate"
    assert rules["model.layers.*.mlp.down_proj"] == "rowwise"
    plan = hp.import_plan(original.program, tmp_path / "config.json")
    assert hp.infer(original.program, plan).params == original.params


def test_exporting_leaves_the_model_as_it_was(tmp_path):
    model = Stack()
    before = [dict(vars(module)) for module in model.modules()]
    by_preset(hp.trace(model, torch.randn(4, 4, 8))).export(tmp_path / "script.py", "torch")
    assert [vars(module) for module in model.modules()] == before
    assert runpy.run_path(tmp_path / "script.py")["LAYOUTS"]["x"] == "[dp, _, _]"
