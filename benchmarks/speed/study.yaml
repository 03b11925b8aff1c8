# paper-emnist for one seed and k, with its grids and its schedule of updates as they are.
# To fit in minutes it has the networks of `small`, and every stage's length is divided by 400.
extends: paper-emnist
name: bench
seeds: [0]
resources: {gpus: auto, cpus: 1, memory: 2G}

stages:
  split: {params: {targets: 0.2}}
  supports: {across: {k: [5]}}
  classifier: {params: {architecture: small, steps: 250}}
  reference: {params: {images: 512}}
  gan:
    params:
      architecture: {g_width: 128, d_width: 8, z_dim: 16}
      batch_size: 32
      steps: 500
  finetune: {params: {batch_size: 32, steps: 125}}
  head: {params: {epochs: 75}}
