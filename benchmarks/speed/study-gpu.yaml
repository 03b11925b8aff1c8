# paper-emnist for one seed and k, with its networks, batch sizes, grids and update schedule.
# To fit in minutes on a GPU, every stage's length is divided by 100.
extends: paper-emnist
name: bench
seeds: [0]

stages:
  split: {params: {targets: 0.2}}
  supports: {across: {k: [5]}}
  classifier: {params: {steps: 1000, cuda_graphs: true}}
  reference: {params: {score_on_device: true}}
  gan: {params: {steps: 2000, cuda_graphs: true}}
  finetune:
    params: {steps: 500, cuda_graphs: true}
    resources: &shared {pack: 8, shared_process: true}
  head:
    params: {epochs: 300, cuda_graphs: true}
    resources: *shared
