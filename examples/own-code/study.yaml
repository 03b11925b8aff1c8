name: diabetes
seeds: [0, 1, 2]
stages:
  fit:
    run: train:train
    params: {epochs: 100}
    space:
      lr: {grid: [1e-3, 1e-2]}
    select: {metric: loss, mode: min}
    resources: {ranks: 2}
