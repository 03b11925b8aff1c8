# The study of `fsaug augment`. Its networks are narrow, so it takes minutes on a CPU.
# Nothing is swept, since a scarce class has too few images for both tuning and evaluation.
name: augment
prepare: fsaug.data:prepare
resources: {gpus: auto, cpus: 1, memory: 2G, time: 1h}

stages:
  split:
    run: fsaug.stages.scarce.split:split
    params: {folds: 5}
    resources: {gpus: 0}

  backbone:  # it needs no training, so it gives the first classifier
    run: fsaug.stages.scarce.backbone:backbone
    needs: [split]
    params: {architecture: "timm:vit_small_patch14_dinov2.lvd142m"}

  supports:  # the command adds the condition `fold`: all, then 1 to `folds`
    run: fsaug.stages.scarce.split:supports
    needs: [split]
    resources: {gpus: 0}

  classifier:
    run: fsaug.stages.classifier:classifier
    needs: [split]
    params:
      architecture: small
      steps: 1500
      evaluate_every: 300
      lr: 3e-3
      lr_schedule: cosine
      label_smoothing: 0.1
    select: {metric: holdout_accuracy, mode: max}
    stop: {}

  reference:
    run: fsaug.stages.reference:reference
    needs: [classifier]
    params: {images: 512}

  gan:
    run: fsaug.stages.gan:gan
    needs: [reference]
    params:
      architecture: {g_width: 128, d_width: 8, z_dim: 16}
      steps: 3000
      evaluate_every: 300
      batch_size: 32
      lr: 1e-3
      embedding_lr: 3e-3
      g_every: 1
      gamma: 2
      ema: 0.99
    select: {metric: fid, mode: min}
    stop: {}

  finetune:
    run: fsaug.stages.scarce.finetune:finetune
    needs: [classifier, gan, supports]
    params:
      steps: 660
      evaluate_every: 60
      batch_size: 16
      lr: 1e-3
      embedding_lr: 0.04
      g_every: 1
      gamma: 3
      ema: 0.97
      dfm: all
      gfm: all  # with embeddings alone, a narrow generator blurs some new classes
    select: {metric: feature_distance, mode: min}
    stop: {}

  samples:
    run: fsaug.stages.scarce.samples:samples
    needs: [finetune]

  head:
    run: fsaug.stages.scarce.head:head
    needs: [samples, backbone]

report:  # of the training, in report/; the paired test is in result/
  stage: finetune
  metrics: [feature_distance]
  default_figures: false
