name: spirals
seeds: [0, 1, 2]
stages:
  train:
    command: python train.py --seed={seed} {args}
    metrics: {pattern: 'epoch (?P<epoch>\d+) val (?P<val>\S+) test (?P<test>\S+)'}
    across: {width: [16, 64]}
    space: {lr: {grid: [0.01, 0.1]}}
    select: {metric: val, mode: max}
