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
