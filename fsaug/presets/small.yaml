# The paper's whole sweep with narrow networks: minutes a seed on a CPU, for any data set.
#   fsaug run small --data PATH
# `fsaug init paper-emnist` shows the stages and the report. The values here are ours.
extends: paper-emnist
name: small
seeds: [0, 1, 2]
data: emnist
resources: {gpus: auto, cpus: 1, memory: 2G, time: 1h}

stages:
  split:
    params: {targets: 0.2}  # a fraction of the classes; 2 or more would be a count

  supports:
    across: {k: [5]}

  classifier:
    params:
      architecture: small
      steps: 1500
      evaluate_every: 300
      lr: 3e-3
      lr_schedule: cosine
      label_smoothing: 0.1

  reference:
    params: {images: 512}

  gan:
    params:
      architecture: {kind: resnet, g_width: 128, d_width: 8, z_dim: 16}
      steps: 3000
      evaluate_every: 300
      batch_size: 32
      lr: 1e-3
      embedding_lr: 3e-3
      g_every: 1  # with the paper's 1:5 and gamma = 100, G does not converge in this budget
      gamma: 2
      ema: 0.99
      embedding_init: auto

  finetune:
    params:
      steps: 540
      evaluate_every: 60
      batch_size: 16
      lr: 1e-3
      embedding_lr: 0.04  # a new class's embedding must change a lot in few steps
      g_every: 1
      gamma: 3
      ema: 0.97
    select: {metric: fid}
    space:
      dfm: {grid: [embed, linear, all]}
      gfm: {grid: [embed, linear]}
    variants:
      method:
        gan-semi:  # a frozen D learns too slowly to be worth a second sweep
          params: {dfm: all}
          space: {alpha: {grid: [1, 2]}, gamma: {grid: [1.5, 3]}}

  samples:
    params: {per_class: 20, held_out: 20}

  head:
    params:
      lr: 3e-3
      epochs: 100
      evaluate_every: 5
      batch_size: 256
      view_budget: 16000  # bounds the time on data with hundreds of classes
    variants:
      method:
        augment: {space: {min_scale: {grid: [0.4, 0.6, 0.8]}}}
        mixup: {space: {mixup: {grid: [0.1, 0.5]}}}
        gan: {space: {n_s: {grid: [2, 5, 10, 20]}}}
        gan-semi: {space: {n_s: {grid: [2, 5, 10, 20]}}}

report:
  ddof: 1
  published: null
