format: 1
model:
  name: GPT2LMHeadModel
  parameters: 29664
  inputs:
    input_ids: "int64[4, 8]"
mesh: {tp: 2}
outputs:
  logits: "[_, _, tp]"
params:
  transformer.wte.weight: "[tp, _]"
  transformer.h.*.attn.c_attn.weight: "[_, 3*tp]"
  transformer.h.*.attn.c_attn.bias: "[3*tp]"
  transformer.h.*.{attn,mlp}.c_proj.weight: "[tp, _]"
  transformer.h.*.mlp.c_fc.weight: "[_, tp]"
  transformer.h.*.mlp.c_fc.bias: "[tp]"
module_outputs:
  transformer.wte:
    0: "[_, _, _]"
  transformer.h.*.{attn,mlp}.c_proj:
    0: "[_, _, _]"
