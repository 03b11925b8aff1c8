# The gain of gan-semi over augment against the length of pretraining, on validation images only.
#   fsaug run benchmarks/gain-curve.yaml --data DATA
extends: small
name: gain-curve
seeds: [0, 1]

stages:
  gan:
    params: {architecture: {kind: paper}, evaluate_every: 250}
    variants:
      pretraining:
        short: {params: {steps: 750}}
        medium: {params: {steps: 2250}}
        long: {params: {steps: 6750}}
  finetune:
    select: {metric: class_fid}
    space: {dfm: null, gfm: {grid: [linear, all]}}
    variants:
      method:
        gan: null
        gan-semi: {params: {alpha: 2}, space: null}
  head:
    variants:
      method: {baseline: null, mixup: null, gan: null}
  test: null

report:
  stage: head
  metrics: [valid_accuracy]
  better: {test_accuracy: null}
  figures: null
