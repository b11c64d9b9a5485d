format: 1
model:
  name: Phi3ForCausalLM
  parameters: 19808
  inputs:
    input_ids: "int64[4, 8]"
mesh: {tp: 2}
params:
  model.embed_tokens.weight: "[tp, _]"
  model.layers.*.self_attn.o_proj.weight: "[_, tp]"
  model.layers.*.self_attn.qkv_proj.weight: "[tp, _]"
  model.layers.*.mlp.gate_up_proj.weight: "[tp, _]"
  model.layers.*.mlp.down_proj.weight: "[_, tp]"
  lm_head.weight: "[tp, _]"
module_inputs:
  model.embed_tokens:
    input: "[_, _]"
  model.layers.*.self_attn.{qkv,o}_proj:
    input: "[_, _, _]"
  model.layers.*.mlp.{gate_up,down}_proj:
    input: "[_, _, _]"
  lm_head:
    input: "[_, _, _]"
module_outputs:
  model.embed_tokens:
    0: "[_, _, _]"
  model.layers.*.self_attn.{qkv,o}_proj:
    0: "[_, _, _]"
  model.layers.*.mlp.{gate_up,down}_proj:
    0: "[_, _, _]"
  lm_head:
    0: "[_, _, _]"
values:
  model.embed_tokens:embedding: "[_, _, _] sum(tp)"
  model.layers.*.self_attn.qkv_proj:linear: "[_, _, tp]"
  model.layers.*.self_attn.o_proj:linear: "[_, _, _] sum(tp)"
  model.layers.*.mlp.gate_up_proj:linear: "[_, _, tp]"
  model.layers.*.mlp.down_proj:linear: "[_, _, _] sum(tp)"
  lm_head:linear: "[_, _, tp]"
