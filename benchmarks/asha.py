"""Replay ASHA over the curves that `benchmarks.asha_curves` has recorded, beside the full grid.

python -m benchmarks.asha [CURVES.csv]

Trials run one at a time, in the controller's order and in random orders. A trial's score is its
best FID. Settings are chosen on every other sweep, and checked on the rest.
"""

import argparse
import itertools
import random
from pathlib import Path
from typing import Any

import pandas

from sweep.hashing import hash_values
from sweep.planning import ray_tune
from sweep.study.schema import Select

type Curve = list[tuple[float, float]]

RECORDED_CURVES = Path(__file__).with_name("asha_curves.csv")
TOLERANCE = 0.05
ORDER_COUNT = 20


def list_curves(rows: pandas.DataFrame) -> list[Curve]:
    """Return the curves of one sweep's `rows`, in the order of `TrialQueue`."""
    curves: dict[str, Curve] = {}
    for row in rows.to_dict("records"):
        values = {name: row[name] for name in ("dfm", "gfm", "gamma")}
        sort_key = hash_values(values, {"k": row["k"], "method": "gan"})
        curves.setdefault(sort_key, []).append((row["step"], row["fid"]))
    return [curves[key] for key in sorted(curves)]


def replay_sweep(curves: list[Curve], settings: dict[str, Any]) -> tuple[float, float]:
    """Return ASHA's share of the steps of `curves`, and its FID's excess over their best."""
    packed = ray_tune.read_scheduler({"asha": settings}, Select(metric="fid", mode="min"), "")
    scheduler = ray_tune.SchedulerAdapter(packed, trial_length=curves[0][-1][0])
    step_count, scores = 0.0, []
    for index, curve in enumerate(curves):
        for step, fid in curve:
            scores.append(fid)
            if scheduler.should_stop(str(index), step, fid):
                break
        step_count += step
    best_fid = min(fid for curve in curves for _, fid in curve)
    return step_count / sum(curve[-1][0] for curve in curves), min(scores) / best_fid - 1


def summarise_sweeps(sweeps: list[list[Curve]], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the share of steps and the count of picks within `TOLERANCE`, for each order."""
    rng = random.Random(0)
    shuffled = [rng.sample(curves, len(curves)) for curves in sweeps for _ in range(ORDER_COUNT)]
    row: dict[str, Any] = {}
    for name, orders in [("run order", sweeps), ("random order", shuffled)]:
        shares, excesses = zip(*(replay_sweep(curves, settings) for curves in orders), strict=True)
        row[f"{name}: steps"] = f"{sum(shares) / len(shares):.0%}"
        row[f"{name}: within 5%"] = f"{sum(e <= TOLERANCE for e in excesses)}/{len(orders)}"
        row[f"{name}: worst"] = f"{max(excesses):.0%}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", nargs="?", default=RECORDED_CURVES)
    table = pandas.read_csv(parser.parse_args().curves)
    sweeps = [list_curves(rows) for _, rows in table.groupby(["seed", "k"])]
    candidates = {"default": {}, "grace 1 step, factor 4": {"grace_period": 1}} | {
        f"grace {percent}%, factor {factor}": {
            "grace_period": table.step.max() * percent / 100,
            "reduction_factor": factor,
        }
        for percent, factor in itertools.product((10, 20, 30, 40, 50), (2, 4, 8))
    }
    for title, subset in [("tuning sweeps", sweeps[::2]), ("held-out sweeps", sweeps[1::2])]:
        rows = {name: summarise_sweeps(subset, settings) for name, settings in candidates.items()}
        print(title, pandas.DataFrame(rows).T.to_string(), sep="\n")


if __name__ == "__main__":
    main()
