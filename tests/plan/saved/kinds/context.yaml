format: 1
model:
  name: LlamaForCausalLM
  parameters: 17664
  inputs:
    input_ids: "int64[4, 8]"
mesh: {cp: 2}
inputs:
  input_ids: "[_, cp]"
outputs:
  logits: "[_, cp, _]"
values:
  model.layers.*.self_attn:{transpose#2,add,add#1}: "[_, cp, _, _]"
  model.layers.*.self_attn:scaled_dot_product_attention: "[_, _, cp, _]"
