# `fsaug augment` with fewer than two plentiful classes, on which no generator can be pretrained.
extends: augment
name: augment

stages:
  supports: null
  classifier: null
  reference: null
  gan: null
  finetune: null
  samples: null
  head: null

report:
  stage: backbone
  metrics: [scored_images]
