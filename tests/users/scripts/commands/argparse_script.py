"""Gradient descent on a parabola. It saves after every step, and has no signal handler."""

import argparse
import json
import os
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path)
parser.add_argument("--seed", type=int)
parser.add_argument("--lr", type=float)
parser.add_argument("--steps", type=int)
args = parser.parse_args()

checkpoint = args.out / "last.json"
start, weight = json.loads(checkpoint.read_text()) if checkpoint.exists() else (0, 1 + args.seed)
for step in range(start, args.steps):
    time.sleep(0.1)
    weight -= args.lr * 2 * weight
    print(f"step {step} val {weight**2}")
    (args.out / "next.json").write_text(json.dumps([step + 1, weight]))
    (args.out / "next.json").replace(checkpoint)
    with Path(os.environ["AUDIT_LOG"]).open("a") as log:
        print(args.seed, args.lr, step, file=log)
