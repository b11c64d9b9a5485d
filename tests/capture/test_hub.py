"""Hugging Face models from a config, a folder or an id."""

import json

import pytest
import torch
import transformers

import hp_explore as hp
from hp_explore.capture.hub.examples import example_inputs
from hp_explore.graph import interpret
from tests.support.models import FAMILIES, llama3_config, tiny

REMOTE_CODE = """
import pathlib
import torch
import transformers

pathlib.Path({witness!r}).touch()

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"
    vocab_size: int = 11

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(config.vocab_size, 4)
        self.post_init()

    def forward(self, input_ids):
        return self.table(input_ids)
"""


@pytest.fixture
def folder(tmp_path):
    tiny("gpt2")[0].save_pretrained(tmp_path)
    return tmp_path


def calls(program):
    return [(call.region.name, call.op.name, call.op.results) for call in program.calls]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_gives_the_calls_of_the_model_with_weights(family):
    model, _ = tiny(family)
    model.config.architectures = [type(model).__name__]
    program = hp.trace(model.config, batch=2)
    assert all(value.data.is_meta for value in program.params.values())
    assert calls(program) == calls(hp.trace(model, batch=2))
    for name, buffer in model.named_buffers():
        torch.testing.assert_close(program.buffers[name].data, buffer)


def test_llama_3_8b_has_its_published_size_and_dtype():
    program = hp.trace(llama3_config("8b"), batch=4, tokens=8192)
    assert sum(value.type.numel for value in program.params.values()) == 8_030_261_248
    assert program.outputs["logits"].type.text == "bfloat16[4, 8192, 128256]"


def test_a_folder_and_its_config_file_open_without_the_weights(folder):
    (folder / "model.safetensors").write_text("not read")
    for source in (folder, f"{folder}/", folder / "config.json"):
        program = hp.trace(source, batch=3, tokens=5)
        assert program.name == "GPT2LMHeadModel" and program.origin == str(source)
        assert program.inputs["input_ids"].type.shape == (3, 5)


def test_an_id_on_the_hub_opens_without_a_download_of_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    program = hp.trace("distilbert/distilgpt2", batch=2, tokens=16)
    assert sum(value.type.numel for value in program.params.values()) == 81_912_576
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


def test_an_id_that_cannot_be_fetched_is_our_own_error(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(hp.TraceError, match="Cannot read the config of distilbert/distilgpt2"):
        hp.trace("distilbert/distilgpt2")


def test_pretrained_weights_come_on_request(folder):
    program = hp.trace(folder, pretrained=True, batch=2, tokens=5)
    want = tiny("gpt2")[0](**program.example[1]).logits
    torch.testing.assert_close(interpret(program)[program.outputs["logits"]], want)


def test_given_inputs_replace_the_example_and_flags_add_to_it(folder):
    ids = torch.ones(1, 3, dtype=torch.long)
    assert "loss" in hp.trace(folder, (ids,), {"labels": ids, "use_cache": False}).outputs
    assert "hidden_states.2" in hp.trace(folder, (), {"output_hidden_states": True}).outputs


def test_the_example_is_the_same_each_time_and_has_no_special_token():
    model, _ = tiny("llama")
    ids = example_inputs(model)["input_ids"]
    assert ids.shape == (8, 64)  # The model has only 64 positions.
    assert ids.min() > 2 and ids.equal(example_inputs(model)["input_ids"])


def test_opening_a_model_leaves_the_generator_and_the_config_alone():
    config, state = transformers.GPT2Config(n_layer=1), torch.get_rng_state()
    before = dict(vars(config))
    hp.trace(config)
    assert vars(config) == before and torch.equal(state, torch.get_rng_state())


def test_code_that_comes_with_a_model_runs_only_when_trusted(tmp_path, monkeypatch):
    modules, model, witness = tmp_path / "modules", tmp_path / "model", tmp_path / "ran"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    monkeypatch.syspath_prepend(modules)
    model.mkdir()
    (model / "own.py").write_text(REMOTE_CODE.format(witness=str(witness)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(hp.TraceError, match="trust_remote_code=True"):
        hp.trace(model)
    assert not witness.exists()
    assert hp.trace(model, trust_remote_code=True).name == "OwnModel"
    assert witness.exists()


def test_an_attention_kernel_that_a_config_names_is_not_loaded(folder):
    fields = json.loads((folder / "config.json").read_text())
    for key in ("attn_implementation", "_attn_implementation", "_attn_implementation_internal"):
        (folder / "config.json").write_text(json.dumps(fields | {key: "flash_attention_2"}))
        assert hp.trace(folder).root.callee.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "gpt2",}', "line 1 column 23"),
        ("{}", "model_type"),
        ("[1]", "has no model_type"),
        ('{"model_type": "no-such-type"}', "no-such-type"),
        ('{"model_type": "gpt2", "n_head": 7}', "Cannot build .* divisible"),
        ('{"model_type": "gpt2", "n_layer": 1000000}', "1,000,000 layers, and the limit is 4,096"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(hp.TraceError, match=message):
        hp.trace(tmp_path / "config.json")


def test_a_config_saved_with_a_byte_order_mark_opens(tmp_path):
    text = '{\r\n"model_type": "gpt2", "n_layer": 1\r\n}'
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert hp.trace(tmp_path).root.callee.config.n_layer == 1


def test_a_path_that_does_not_exist_is_not_taken_for_an_id(tmp_path):
    for source in (tmp_path / "missing", "./missing", "missing.json"):
        with pytest.raises(hp.TraceError, match="no file or folder"):
            hp.trace(source)
    with pytest.raises(hp.TraceError, match=r"has no config\.json"):
        hp.trace(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "batch must be a whole number"),
        ({"tokens": "128"}, "tokens must be a whole number"),
        ({"batch": 10**6, "tokens": 10**6}, "limit of 67,108,864 tokens"),
        ({"tokens": 65}, r"index 64 is out of range for transformer\.wpe\.weight, which has 64"),
        ({"args": torch.ones(1, 2, dtype=torch.long), "batch": 2}, "Leave them out"),
    ],
)
def test_sizes_that_cannot_work_are_refused(folder, options, message):
    with pytest.raises(hp.TraceError, match=message):
        hp.trace(folder, **options)


def test_an_image_model_has_no_tokens_to_choose():
    with pytest.raises(hp.TraceError, match="takes pixel_values"):
        hp.trace(tiny("vit")[0], tokens=16)
