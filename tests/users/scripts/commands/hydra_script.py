"""Gradient descent on a parabola, configured by Hydra. It saves only when it gets SIGTERM."""

import csv
import json
import os
import signal
import time
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig


@hydra.main(config_path="conf", config_name="config")
def main(config):
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    output_directory = Path(HydraConfig.get().runtime.output_dir)
    checkpoint, start, weight = output_directory / "last.json", 0, 1 + config.seed
    if checkpoint.exists():
        start, weight = json.loads(checkpoint.read_text())
    with (output_directory / "metrics.csv").open("a", newline="", buffering=1) as file:
        writer = csv.writer(file)
        writer.writerow(["step", "val"])
        for step in range(start, config.steps):
            time.sleep(0.1)
            weight -= config.lr * config.curvature * weight
            writer.writerow([step, weight**2])
            with Path(os.environ["AUDIT_LOG"]).open("a") as log:
                print(config.seed, config.lr, step, file=log)
            if signals:
                break
    time.sleep(1 if signals else 0)  # A large model takes time to save.
    checkpoint.write_text(json.dumps([step + 1 if start < config.steps else start, weight]))


if __name__ == "__main__":
    main()
