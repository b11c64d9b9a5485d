format: 2
model:
  inputs:
    - input_ids: "int64[8, 4096]"
    - attention_mask: "int64[8, 4096]"
mesh: [pp: 2, dp: 2, tp: 4]
inputs:
  - input_ids: "[dp, _]"
outputs:
  - "[dp, _, tp]"
  - null
params:
  - "*.weight": "[dp, _]"
  - model.layers.*.self_attn.{k,v}_proj.weight: "[tp/2, _]"
  - model.layers.*.mlp.gate_up_proj.weight: "[2*tp, _]"
  - model.layers.0.qkv.weight: "[(4096+1024+1024)*tp*dp, _]"
params_used:
  - lm_head.weight: "[tp, _]"
grads:
  - lm_head.weight: "[tp*dp, _]"
optimizer:
  - lm_head.weight: "[tp*dp, _]"
module_inputs:
  - model.layers.*.mlp:
      - mask: "[]"
      - 0: "[dp, _, _]"
module_outputs:
  - model.layers.*.mlp:
      - 0: "[dp, _, _] sum(tp)"
values:
  - model.layers.*.self_attn:view#2: "[dp, _, tp, _]"
pipeline:
  axis: pp
  starts:
    - model.layers.8
    - model.layers.16
    - model.layers.24
  microbatches: 8
  schedule: interleaved
recompute:
  - attention
  - "*.mlp"
precision:
  compute: bfloat16
  stored: float32
  reduce: bfloat16
  fp8: false
loss_chunks: 4
module_overrides:
  - match: "*.input_layernorm"
    module_type: LlamaRMSNorm
    factory: my_kernels.make_norm
injections:
  - match:
      - model.layers.0.mlp
      - model.layers.1.mlp
    local_compute_fn: my_kernels.fused_mlp
    inner_wrapper: my_kernels.timed
rules:
  mine::total: "i j -> i j | whole(j)"
