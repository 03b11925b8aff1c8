# study.yaml with the networks and batch sizes of paper-emnist.
extends: study.yaml

stages:
  classifier: {params: {architecture: resnet50}}
  gan:
    params:
      architecture: {g_width: 256, d_width: 32, z_dim: 64}
      batch_size: 64
  finetune: {params: {batch_size: 64}}
