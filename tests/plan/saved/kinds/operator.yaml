format: 1
model:
  name: matmul
  parameters: 0
  inputs:
    input: "float32[8, 16]"
    other: "float32[16, 32]"
mesh: {dp: 2, tp: 2}
inputs:
  - "[dp, tp]"
  - "[tp, _]"
outputs:
  - "[dp, _]"
