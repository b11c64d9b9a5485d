format: 1
model:
  name: LlamaForCausalLM
  parameters: 17664
  inputs:
    input_ids: "int64[4, 8]"
mesh: {dp: 2}
inputs:
  input_ids: "[dp, _]"
outputs:
  logits: "[dp, _, _]"
optimizer:
  model.embed_tokens.weight: "[dp, _]"
  model.layers.*.self_attn.{q,k,v,o}_proj.weight: "[dp, _]"
  model.layers.*.mlp.{gate,up,down}_proj.weight: "[dp, _]"
  model.layers.*.{input,post_attention}_layernorm.weight: "[dp]"
  model.norm.weight: "[dp]"
