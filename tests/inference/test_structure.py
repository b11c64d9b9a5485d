"""What the graph shows of a model: repeated layers, dimension names, batch and sequence."""

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.graph.repeats import repeats_of
from hp_explore.inference.analysis.dimension_names import dimension_names
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.scaled_down.resize import trace_at_size
from tests.support.models import BATCH, FAMILIES, TOKENS, llama3_program, tiny, tiny_program


def repeated_names(program):
    return [[region.name for region in repeat.regions] for repeat in repeats_of(program)]


def test_like_layers_are_one_repeat_and_their_names_correspond():
    program = llama3_program("8b", layers=8)
    (repeat,) = repeats_of(program)
    assert repeated_names(program) == [[f"model.layers.{n}" for n in range(8)]]
    assert repeat.counterparts("model.layers.3.mlp:mul")[7] == "model.layers.7.mlp:mul"
    assert repeat.counterparts("model.layers.30.mlp") == ["model.layers.30.mlp"]


def test_a_layer_that_differs_is_no_repeat():
    model, inputs = tiny("t5", num_layers=4)  # Only the first block makes the position bias.
    assert repeated_names(hp.trace(model, (), inputs)) == [
        [f"{stack}.block.{n}" for n in (1, 2, 3)] for stack in ("encoder", "decoder")
    ]


def test_the_same_calls_on_another_data_flow_are_no_repeat():
    class Step(nn.Module):
        def __init__(self, swap):
            super().__init__()
            self.swap = swap

        def forward(self, x):
            y = x.sin()
            return y - x if self.swap else x - y

    model = nn.Sequential(*map(Step, [False, True, False, True, True]))
    assert repeated_names(hp.trace(model, torch.ones(2))) == [list("02"), list("134")]


def test_repeats_inside_repeats_come_after_those_around_them():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3)))
    program = hp.trace(model, torch.ones(2, requires_grad=True))
    assert repeated_names(program) == [list("012"), *([f"{n}.0", f"{n}.1"] for n in range(3))]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("batch", [1, 3])
def test_attention_and_embeddings_name_the_dimensions(attention, batch):
    program = hp.trace(tiny("qwen3", attn_implementation=attention)[0], batch=batch, tokens=5)
    names = {value.name: found for value, found in dimension_names(program).items()}
    assert names["model.layers.1.mlp.down_proj:linear"] == ("batch", "sequence", "hidden")
    assert names["model.layers.1.mlp.up_proj:linear"] == ("batch", "sequence", None)
    assert names["model.layers.1.self_attn:view"] == ("batch", "sequence", "heads", "head size")
    assert names["model.layers.1.self_attn.q_proj.weight"] == ("heads×head size", "hidden")
    assert names["lm_head:linear"] == ("batch", "sequence", "vocabulary")


@pytest.mark.parametrize("family", FAMILIES)
def test_named_dimensions_are_those_that_change_with_the_inputs(family):
    program, tokens = tiny_program(family), None if family == "vit" else 11
    assert input_sizes(program) == (BATCH, tokens and TOKENS)
    again = {
        v.name: v.type.shape
        for call in trace_at_size(program, batch=7, tokens=tokens).calls
        for v in call.results
    }
    named = [(v, names) for v, names in dimension_names(program).items() if v.name in again]
    assert len(named) > len(program.calls) / 2
    for value, names in named:
        for name, old, new in zip(names, value.type.shape, again[value.name], strict=True):
            changed = {"batch": 7, "sequence": tokens or old, "batch×sequence": 77}
            assert name is None or new == changed.get(name, old), (value.name, names)


def test_a_model_that_puts_the_sequence_first_is_read_so():
    program = hp.trace(nn.TransformerEncoderLayer(8, 2, 8), torch.ones(5, 3, 8))
    assert input_sizes(program) == (3, 5)


def test_masks_labels_and_positions_follow_the_new_sizes():
    model, inputs = tiny("llama")
    ids = inputs["input_ids"]
    inputs |= {"attention_mask": torch.ones_like(ids), "labels": ids}
    program = hp.trace(model, (), inputs | {"position_ids": torch.arange(TOKENS)[None]})
    again = trace_at_size(program, batch=6, tokens=20).example[1]
    assert {again[name].shape for name in ("input_ids", "attention_mask", "labels")} == {(6, 20)}
    assert again["position_ids"].tolist() == [list(range(20))]


def test_an_operator_has_no_batch_to_change():
    program = hp.trace(torch.matmul, (torch.ones(2, 3), torch.ones(3, 4)))
    assert input_sizes(program) == (None, None) and not dimension_names(program)
    with pytest.raises(hp.TraceError, match="show no batch dimension"):
        trace_at_size(program, batch=4)
