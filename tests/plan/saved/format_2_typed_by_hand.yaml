# Column then row, with the sum left pending.
format: 2
mesh:
  - on: 2
  - y: 4
inputs:
  - [on, None, null]
  - ~
outputs: [[on, _, _] sum(y)]
params:
- *.up.weight: &column [2*y, _]
- {gate, other}.weight: *column
- "*.down.weight": '[_, y]'
- {0.bias: [(4+2+2)*y%2]}
module_outputs:
  - mlp: {0: [on, _, _] sum(y)}
  - *:
      logits: [on*y] # a comment
microbatches: 4
recompute: true
precision: {compute: BF16, fp8: yes}
injections:
  - match: [*.mlp, 0]
    local_compute_fn: {_target_: my_kernels.mlp}
