# The paper's experiment on EMNIST Balanced. It needs GPUs: see `fsaug plan paper-emnist`.
# A value marked "code" is from the authors' code, and one marked "ours" from neither it nor the
# text. docs/paper.md has the whole map.
name: paper-emnist
seeds: [0, 1, 2, 3, 4]
data: emnist
prepare: fsaug.data:prepare
resources: {gpus: 1, cpus: 4, memory: 16G, time: 4h}

stages:
  split:
    run: fsaug.stages.split:split
    params: {targets: 10}  # code; the text has 9
    resources: {gpus: 0}

  supports:
    run: fsaug.stages.supports:supports
    needs: [split]
    across: {k: [5, 10, 15, 25]}
    resources: {gpus: 0}

  classifier:  # section 2.1
    run: fsaug.stages.classifier:classifier
    needs: [split]
    params:
      architecture: resnet18  # code; the text has resnet50
      lr: 1e-4
      min_scale: 0.7
      batch_size: 64  # ours
      steps: 100000  # ours
      evaluate_every: 1000  # ours
    select: {metric: holdout_accuracy, mode: max}
    stop: {patience: 20}  # ours

  features:
    run: fsaug.stages.features:features
    needs: [classifier]

  reference:  # `extractor: inception` gives the standard FID instead
    run: fsaug.stages.reference:reference
    needs: [classifier]
    params: {extractor: classifier, images: 5000}

  gan:  # sections 2.2 and 4
    run: fsaug.stages.gan:gan
    needs: [reference]
    params:
      architecture: {kind: paper, g_width: 256, d_width: 32, z_dim: 64}  # the widths are ours
      lr: 2e-4
      betas: [0.0, 0.9]
      g_every: 5
      gamma: 100
      batch_size: 64  # ours
      steps: 200000  # ours
      evaluate_every: 5000  # ours
    select: {metric: fid, mode: min}
    stop: {patience: 10}  # ours

  finetune:  # sections 2.3 and 5
    run: fsaug.stages.finetune:finetune
    needs: [gan, supports]
    params:
      lr: 2e-4
      betas: [0.0, 0.9]
      g_every: 5
      gamma: 100
      batch_size: 64  # ours
      steps: 50000  # ours
      evaluate_every: 500  # ours
    space:
      dfm: {grid: [embed, linear, all]}
      gfm: {grid: [embed, linear]}
    variants:
      method:
        gan: {params: {alpha: 0}}
        gan-semi: {space: {alpha: {grid: [0.1, 1, 5, 50, 100]}}}  # the paper's grid for CIFAR-100
    select: {metric: class_fid, mode: min}  # code; the text has fid, and pr_score with mode: max
    stop: {patience: 10}  # ours

  samples:
    run: fsaug.stages.samples:samples
    needs: [finetune, features]
    params: {per_class: 50, held_out: 100}  # held_out is ours

  head:  # section 4.1
    run: fsaug.stages.head:head
    needs: [features, supports]
    params:
      lr: 2e-5
      epochs: 30000
      batch_size: 64  # ours; the code has 32
      evaluate_every: 100  # ours
    variants:
      method:
        baseline: {}
        augment: {space: {min_scale: {grid: [0.2, 0.4, 0.6, 0.8]}}}
        mixup: {params: {min_scale: 0.8}, space: {mixup: {grid: [0.1, 0.2, 0.5, 1.0]}}}
        gan: &with-samples
          needs: [samples]
          params: {min_scale: 0.8}
          space: {n_s: {grid: [1, 2, 3, 5, 10, 15, 20, 50]}}  # section 4.1's and S7.6's together
        gan-semi: *with-samples
    select: {metric: valid_accuracy, mode: max}
    stop: {}  # no patience: the best of all epochs is kept

  test:
    run: fsaug.stages.test:test
    needs: [head]

report:
  ddof: 0  # the paper's ± is the population deviation
  stage: test
  metrics: [test_accuracy, valid_accuracy]
  compare: method
  baseline: augment
  better: {test_accuracy: higher, valid_accuracy: higher}
  measured_by:
    fid: extractor
    class_fid: extractor
    class_consistency: extractor
    initial_fid: extractor
    source_fid: extractor
    precision: extractor
    recall: extractor
    pr_score: extractor
  relative: [fid, class_fid, initial_fid, source_fid]
  labels:
    seed: Dataset seed
    test_accuracy: Test accuracy (%)
    valid_accuracy: Validation accuracy (%)
    fake_valid_accuracy: Accuracy on generated images (%)
    fid: Validation FID
    class_fid: Class-averaged FID
    class_consistency: Class consistency (%)
    source_fid: Source FID
    initial_fid: FID before fine-tuning
    precision: Precision
    recall: Recall
  figures:
    fid-by-k:
      title: FID by shots
      caption: Counterpart of the paper's Figure 3, left.
      stage: finetune
      metrics: [fid, source_fid]
      x: k
      hue: metric
      where: {method: gan}
    fid-by-dfm:
      title: FID by discriminator fine-tuning mode
      caption: Counterpart of the paper's Figure 3, right.
      stage: finetune
      metrics: [fid]
      x: dfm
      hue: k
      trials: all
      where: {method: gan}
    forgetting:
      title: FID during fine-tuning
      caption: Counterpart of the paper's Figure 4.
      stage: finetune
      kind: curve
      metrics: [fid, source_fid]
      hue: gfm
      trials: all
      where: {method: gan}
    accuracy-by-samples:
      title: Accuracy on real and on generated images
      caption: Counterpart of the paper's Figures 5 and S7.
      stage: head
      metrics: [valid_accuracy, fake_valid_accuracy]
      x: n_s
      hue: metric
      panel: method
      trials: all
      where: {method: [gan, gan-semi]}
    semi-supervised:
      title: Supervised and semi-supervised fine-tuning
      caption: Counterpart of the paper's Figures 6, S9 and S11.
      stage: finetune
      metrics: [fid, precision, recall]
      x: k
      hue: method
    fid-by-alpha:
      title: FID by the weight of the unlabelled loss
      caption: Counterpart of the paper's Figure S10.
      stage: finetune
      metrics: [fid]
      x: alpha
      hue: p_ada
      trials: all
  sheets:
    samples:
      title: Generated samples
      caption: "One row per target class: real supports on the left, generated images on the right."
      stage: samples
      file: sheet.png
  published:
    source: Beckham et al., Tables 1, 2 and S5
    note: On the whole of EMNIST Balanced, over five dataset seeds.
    rows:
      - {at: {k: 5, method: baseline}, values: {valid_accuracy: [90.97, 4.62]}}
      - {at: {k: 5, method: augment}, values: {valid_accuracy: [91.27, 4.72], test_accuracy: [90.65, 4.52]}}
      - {at: {k: 5, method: mixup}, values: {valid_accuracy: [91.00, 4.39], test_accuracy: [90.69, 4.34]}}
      - {at: {k: 5, method: gan}, values: {valid_accuracy: [91.11, 4.62], test_accuracy: [90.81, 4.53]}}
      - {at: {k: 5, method: gan-semi}, values: {valid_accuracy: [92.12, 4.34], test_accuracy: [91.64, 4.35]}}
      - {at: {k: 10, method: baseline}, values: {valid_accuracy: [92.68, 4.01]}}
      - {at: {k: 10, method: augment}, values: {valid_accuracy: [92.77, 4.06], test_accuracy: [92.22, 4.19]}}
      - {at: {k: 10, method: mixup}, values: {valid_accuracy: [92.68, 3.99], test_accuracy: [92.27, 4.05]}}
      - {at: {k: 10, method: gan}, values: {valid_accuracy: [92.85, 4.02], test_accuracy: [92.50, 4.11]}}
      - {at: {k: 10, method: gan-semi}, values: {valid_accuracy: [93.27, 4.00], test_accuracy: [92.95, 4.14]}}
      - {at: {k: 15, method: baseline}, values: {valid_accuracy: [93.45, 3.69]}}
      - {at: {k: 15, method: augment}, values: {valid_accuracy: [93.47, 3.80], test_accuracy: [93.02, 3.94]}}
      - {at: {k: 15, method: mixup}, values: {valid_accuracy: [93.32, 3.68], test_accuracy: [93.04, 3.65]}}
      - {at: {k: 15, method: gan}, values: {valid_accuracy: [93.35, 3.79], test_accuracy: [92.90, 4.03]}}
      - {at: {k: 15, method: gan-semi}, values: {valid_accuracy: [93.79, 3.72], test_accuracy: [93.42, 3.84]}}
      - {at: {k: 25, method: augment}, values: {valid_accuracy: [93.88, 3.75], test_accuracy: [93.39, 3.99]}}
      - {at: {k: 25, method: gan}, values: {valid_accuracy: [93.85, 3.61], test_accuracy: [93.29, 3.86]}}
      - {at: {k: 25, method: gan-semi}, values: {valid_accuracy: [94.10, 3.53], test_accuracy: [93.62, 3.80]}}
