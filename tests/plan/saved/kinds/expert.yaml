format: 1
model:
  name: MixtralForCausalLM
  parameters: 47712
  inputs:
    input_ids: "int64[4, 8]"
mesh: {ep: 2}
inputs:
  input_ids: "[ep, _]"
outputs:
  logits: "[ep, _, _]"
params:
  model.layers.*.mlp.experts.{gate_up,down}_proj: "[ep, _, _]"
