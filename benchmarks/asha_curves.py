"""Record the FID curves of GAN fine-tuning sweeps, for `benchmarks.asha`.

python -m benchmarks.asha_curves CURVES.csv [--data PATH] [--out DIR] [KEY=VALUE ...]

By default these are 10 sweeps of 12 points, one for each number of supports, with the quickstart's
networks reduced until all of them take a quarter of an hour on one core. Overrides enlarge them.
"""

import argparse

import sweep
from fsaug.studies import load_study

FINETUNING_ONLY = [
    *(f"stages.{name}=null" for name in ("samples", "head", "test")),
    "report=null",
    "seeds=[0]",
    "supports.k=[2, 3, 4, 5, 6, 8, 10, 12, 15, 20]",
    "reference.images=96",
    "gan.params={steps: 400, evaluate_every: 200, batch_size: 8}",
    "gan.architecture={kind: resnet, g_width: 32, d_width: 4}",
    "finetune.gan-semi=null",
    "finetune.params={steps: 120, evaluate_every: 12, batch_size: 6, ema: 0.9}",
    "finetune.dfm={grid: [embed, linear, all]}",
    "finetune.gfm={grid: [embed, linear]}",
    "finetune.gamma={grid: [0.5, 2]}",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--data")
    parser.add_argument("--out", default="runs/asha")
    options = parser.parse_intermixed_args()
    study = load_study("quickstart", [*FINETUNING_ONLY, *options.overrides], data=options.data)
    results = sweep.run(study, options.out, on="local")
    trials = results.trials.query("stage == 'finetune'")[
        ["trial", "seed", "k", "dfm", "gfm", "gamma"]
    ]
    curves = trials.merge(results.curves[["trial", "step", "fid"]]).drop(columns="trial")
    curves.to_csv(options.curves, index=False, float_format="%.5g")


if __name__ == "__main__":
    main()
