# The most accurate method and its comparison methods, for any data set that `small` accepts.
#   fsaug run best --data PATH
# A teacher labels the unlabelled images, a flow learns from them, and a head on the frozen
# classifier imitates the teacher on real and generated images. `self-training` is the same
# without the flow, so the difference between the two is the generator's contribution.
extends: small
name: best

stages:
  finetune:
    variants: {method: {gan: null}}

  teacher:
    run: fsaug.stages.teacher:teacher
    needs: [classifier, supports]
    space:
      distortion: {grid: [0.025, 0.1]}  # thin strokes tolerate little distortion
      neighbours: {grid: [0, 10]}
      balance: {grid: [0, 10]}  # 10 costs over ten points on strongly imbalanced classes
    select: {metric: label_accuracy, mode: max}
    stop: {}

  flow:
    run: fsaug.stages.flow:flow
    needs: [reference]
    params: {steps: 2000, batch_size: 48, lr: 2e-3}
    select: {metric: fid, mode: min}
    stop: {patience: 3}

  adapt:
    run: fsaug.stages.flow:adapt
    needs: [flow, teacher]
    params: {steps: 600, evaluate_every: 200, batch_size: 48, lr: 1e-3}
    select: {metric: fid, mode: min}
    stop: {patience: 3}

  samples:
    needs: [features]
    variants:
      method:
        best: {needs: [adapt], params: {per_class: 80}}
        gan-semi: {needs: [finetune]}

  head:
    variants: {method: {baseline: null, mixup: null, gan: null}}

  centroid:
    run: fsaug.stages.centroid:centroid
    needs: [features, supports]

  distil:
    run: fsaug.stages.distil:distil
    needs: [features, teacher]
    variants:
      method:
        self-training: {}
        best: {needs: [samples], space: {n_s: {grid: [5, 20, 80]}}}
    select: {metric: valid_accuracy, mode: max}

  test:
    needs: []
    variants:
      method:
        augment: {needs: [head]}
        centroid: {needs: [centroid]}
        gan-semi: {needs: [head]}
        self-training: {needs: [distil]}
        best: {needs: [distil]}

report:
  contrasts: [[best, self-training]]
  labels: {label_accuracy: Accuracy of the teacher's labels (%)}
  figures:
    fid-by-k: null
    fid-by-dfm: null
    forgetting: null
    accuracy-by-samples: null
    semi-supervised: null
    fid-by-alpha: null
    generators:
      title: The flow and the GAN
      stage: samples
      metrics: [fid, precision, recall]
      x: method
    self-training:
      title: The teacher's labels during self-training
      stage: teacher
      kind: curve
      metrics: [label_accuracy]
      hue: seed
