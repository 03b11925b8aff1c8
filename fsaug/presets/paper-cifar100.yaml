# The paper's experiment on CIFAR-100 (section S7.3.1). It needs GPUs.
# `fsaug init paper-emnist` shows the rest. A value marked "ours" is not given by the paper.
extends: paper-emnist
name: paper-cifar100
seeds: [0, 1, 2]
data: cifar100

stages:
  split:
    params: {targets: 20}

  supports:
    across: {k: [50]}

  classifier:
    params: {architecture: resnet50}

  gan:
    params:
      architecture: {kind: biggan, g_width: 256, d_width: 256}  # the widths are ours
      ema: 0.999  # the decay is ours

  finetune:
    select: {metric: fid}
    params:
      ema: 0.99  # the decay is ours
    space:  # Figure S10
      dfm: {grid: [linear, all]}
      gfm: {grid: [linear, all]}
      p_ada: {grid: [0.0, 0.5]}

report:
  published:
    source: Beckham et al., Table S4
    note: On the whole of CIFAR-100, over three dataset seeds.
    rows:
      - {at: {k: 50, method: augment}, values: {valid_accuracy: [73.55, 1.58], test_accuracy: [70.78, 2.65]}}
      - {at: {k: 50, method: gan}, values: {valid_accuracy: [73.46, 1.46], test_accuracy: [70.79, 3.08]}}
      - {at: {k: 50, method: gan-semi}, values: {valid_accuracy: [73.56, 1.56], test_accuracy: [71.06, 2.31]}}
