"""Train a small network to tell two noisy spirals apart."""

import argparse

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

rng = np.random.default_rng(args.seed)
y, angle = rng.choice([-1, 1], 3000), rng.uniform(1, 8, 3000)
x = np.c_[np.cos(angle), np.sin(angle)] * (y * angle / 4)[:, None] + rng.normal(0, 0.15, (3000, 2))
hidden = np.tanh(x @ rng.normal(0, 2, (2, args.width)) + rng.normal(0, 2, args.width))
weights = np.zeros(args.width)
for epoch in range(1, args.epochs + 1):
    for row in rng.permutation(1000):
        weights += args.lr * y[row] * hidden[row] * (y[row] * hidden[row] @ weights < 1)
    is_correct = np.sign(hidden @ weights) == y
    print(f"epoch {epoch} val {is_correct[1000:2000].mean()} test {is_correct[2000:].mean()}")
