format: 1
model:
  name: LlamaForCausalLM
  parameters: 17664
  inputs:
    input_ids: "int64[4, 8]"
mesh: {tp: 4}
outputs:
  logits: "[_, _, tp]"
params:
  model.embed_tokens.weight: "[tp, _]"
  model.layers.*.self_attn.q_proj.weight: "[tp, _]"
  model.layers.*.self_attn.{k,v}_proj.weight: "[tp/2, _]"
  model.layers.*.self_attn.o_proj.weight: "[_, tp]"
  model.layers.*.mlp.{gate,up}_proj.weight: "[tp, _]"
  model.layers.*.mlp.down_proj.weight: "[_, tp]"
module_outputs:
  model.embed_tokens:
    0: "[_, _, _]"
  model.layers.*.self_attn.o_proj:
    0: "[_, _, _]"
  model.layers.*.mlp.down_proj:
    0: "[_, _, _]"
