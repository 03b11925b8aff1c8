# Every stage on scikit-learn's digits, for three seeds, in a few minutes. Nothing is downloaded.
# It demonstrates the harness; for meaningful accuracies, run `small`.
# `fsaug init quickstart` prints it in full.
extends: small
name: quickstart
data: digits

stages:
  split:
    params: {targets: 3}

  classifier:
    params: {steps: 160, evaluate_every: 80, batch_size: 32}

  reference:
    params: {images: 192}

  gan:
    params:
      architecture: {g_width: 64, d_width: 8, z_dim: 8}
      steps: 700
      evaluate_every: 175
      batch_size: 16
      gamma: 1
      ema: 0.95
      embedding_init: random

  finetune:
    params:
      steps: 225
      evaluate_every: 25
      batch_size: 12
      dfm: all
      gamma: 1
      ema: 0.95
    space:
      gfm: {grid: [embed, all]}
    variants:
      method:
        gan-semi: {params: {alpha: 1}, space: null}

  samples:
    params: {per_class: 12, held_out: 40}

  head:
    params: {epochs: 40, views: 16}
    variants:
      method:
        augment: {space: {min_scale: {grid: [0.6, 0.8]}}}
        gan: {space: {n_s: {grid: [2, 10]}}}
        gan-semi: {space: {n_s: {grid: [2, 10]}}}

report:
  figures:
    fid-by-k: null
    fid-by-dfm: null
    fid-by-alpha: null
