# The paper's experiment on Omniglot. It needs GPUs. `fsaug init paper-emnist` shows the rest.
# A value marked "ours" is one that the paper does not give.
extends: paper-emnist
name: paper-omniglot
data: omniglot

stages:
  split:
    params: {targets: 212}

  supports:
    across: {k: [5]}

  classifier:
    params: {architecture: resnet50}

  gan:
    params:
      architecture: {g_width: 1024, d_width: 64}  # G as the authors' code suggests; D is ours

  finetune:
    select: {metric: fid}  # as in the authors' code, for so many classes
    params: {steps: 100000, evaluate_every: 1000}  # ours
    space:
      gamma: {grid: [10, 20, 100]}  # section S7.5.1's picks, and EMNIST's value

  samples:
    params: {per_class: 20, held_out: 20}
    space:
      sigma: {grid: [1.0, 1.5]}  # Figure S8
    select: {metric: fid, mode: min}  # ours

  head:
    variants:
      method:
        augment: {space: {min_scale: {grid: [0.2, 0.4, 0.6, 0.8, 1.0]}}}  # S7.6.4 has 1.0
        gan: {space: {n_s: {grid: [1, 2, 3, 5, 10, 20]}}}
        gan-semi: {space: {n_s: {grid: [1, 2, 3, 5, 10, 20]}}}

report:
  figures:
    coverage-by-sigma:
      title: Precision and recall by the deviation of z
      caption: Counterpart of the paper's Figure S8.
      stage: samples
      metrics: [precision, recall]
      x: sigma
      hue: method
      trials: all
  published:
    source: Beckham et al., Table 3
    note: Over five dataset seeds.
    rows:
      - {at: {k: 5, method: augment}, values: {valid_accuracy: [97.35, 0.33], test_accuracy: [95.56, 0.47]}}
      - {at: {k: 5, method: mixup}, values: {valid_accuracy: [96.85, 0.34], test_accuracy: [94.95, 0.86]}}
      - {at: {k: 5, method: gan}, values: {valid_accuracy: [97.33, 0.32], test_accuracy: [95.49, 0.58]}}
      - {at: {k: 5, method: gan-semi}, values: {valid_accuracy: [97.40, 0.29], test_accuracy: [95.28, 0.65]}}
