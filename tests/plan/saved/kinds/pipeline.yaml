format: 1
model:
  name: LlamaForCausalLM
  parameters: 17664
  inputs:
    input_ids: "int64[4, 8]"
mesh: {pp: 2}
outputs:
  logits: "[_, _, _]"
pipeline:
  axis: pp
  starts:
    - model.layers.1
  microbatches: 4
