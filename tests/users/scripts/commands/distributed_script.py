"""Gradient descent on a parabola, for `torchrun`. Each rank has a share of the gradient."""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path)
parser.add_argument("--seed", type=int)
parser.add_argument("--lr", type=float)
parser.add_argument("--steps", type=int)
args = parser.parse_args()

dist.init_process_group("gloo")
assert (dist.get_world_size(), int(os.environ["LOCAL_RANK"])) == (2, dist.get_rank())
checkpoint, start = args.out / "last.pt", 0
weight = torch.tensor(1 + args.seed, dtype=torch.float64)
if checkpoint.exists():
    start, weight = torch.load(checkpoint)
for step in range(start, args.steps):
    time.sleep(0.1)
    gradient = weight.clone()
    dist.all_reduce(gradient)
    weight -= args.lr * gradient
    if dist.get_rank() == 0:
        with (args.out / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step, "val": weight.item() ** 2}), file=file)
        torch.save((step + 1, weight), args.out / "next.pt")
        (args.out / "next.pt").replace(checkpoint)
        with Path(os.environ["AUDIT_LOG"]).open("a") as log:
            print(args.seed, args.lr, step, file=log)
dist.destroy_process_group()
