seed: 0
lr: 0.5
steps: 1
curvature: 2
