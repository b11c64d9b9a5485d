"""The gallery's models: their published sizes, their plans, and a Hugging Face id."""

import dataclasses

import pytest
import transformers

import hp_explore as hp
from hp_explore.cost.calibration import MEMORY_ROOM
from hp_explore.widgets.gallery.examples import FEATURED
from hp_explore.widgets.gallery.models import WELL_KNOWN

pytestmark = pytest.mark.slow

# Parameters, as their papers and model cards give them.
PUBLISHED = {
    "GPT-2 small": 124e6,
    "Llama 3 8B": 8.03e9,
    "Llama 3 70B": 70.6e9,
    "Llama 3 405B": 405e9,
    "Qwen3 32B": 32.8e9,
    "Qwen3 30B-A3B": 30.5e9,
    "Mixtral 8x7B": 46.7e9,
    "gpt-oss 120B": 116.8e9,
    "DeepSeek-V3 671B": 671e9,
    "ViT Large": 304e6,
    "DiT XL": 675e6,
}


@pytest.mark.parametrize("model", WELL_KNOWN, ids=lambda model: model.title)
def test_a_model_has_its_published_size_and_a_plan_that_fits_with_room(model):
    program = model.traced()
    size = sum(value.type.numel for value in program.params.values())
    assert size == pytest.approx(PUBLISHED[model.title], rel=0.005)
    cost = hp.infer(program, model.plan_for(program)).cost("h100")
    assert cost.total_memory < (1 - MEMORY_ROOM) * cost.hardware.memory


def test_the_diffusion_transformer_runs_under_tensor_parallelism():
    sizes = {"layers": 2, "width": 16, "heads": 2, "patches": 256}
    program = dataclasses.replace(WELL_KNOWN[-1], sizes=sizes, batch=2).traced()
    plan = hp.preset(program, hp.Mesh(dp=2, tp=2), data="dp", tensor="tp")
    assert hp.infer(program, plan).run(backward=True).ok


def test_a_title_opens_its_model_from_code():
    explorer = hp.explore("vit large")
    assert explorer.plan.mesh == hp.Mesh(dp=8) and explorer.plan.optimizer
    explorer.close()
    with pytest.raises(hp.TraceError, match="comes with its batch"):
        hp.explore("ViT Large", batch=2)


def test_a_folder_opens_on_a_searched_plan_and_an_operator_gets_its_mesh_back(
    open_screen, tmp_path
):
    call, program = FEATURED[0].call().traced()
    gallery = open_screen(program, hp.Plan(hp.Mesh(x=3)), call)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 64}
    transformers.LlamaConfig(num_hidden_layers=2, **sizes).save_pretrained(tmp_path)
    mesh = gallery.plan.mesh
    gallery.use("Open the model", name=str(tmp_path / "missing"))
    assert "There is no file or folder" in gallery.problem
    gallery.use("Open the model", name=f" {tmp_path} ")
    assert gallery.session.traced.origin == str(tmp_path) and gallery.plan.mesh.size == 8
    assert "Search chose this plan" in gallery.page().get_text()
    gallery.use("Back to the operators")
    assert gallery.plan.mesh == mesh
