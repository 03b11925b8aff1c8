"""A random forest that grows in steps on two threads, and is dumped after each step."""

import joblib
from sklearn.datasets import make_regression
from sklearn.ensemble import RandomForestRegressor


def main(output_directory, seed, log_step):
    inputs, targets = make_regression(60, 4, random_state=seed)
    path = output_directory / "forest.joblib"
    forest = RandomForestRegressor(0, warm_start=True, n_jobs=2, random_state=seed)
    if path.exists():
        forest = joblib.load(path)
    for tree_count in range(forest.n_estimators + 1, 9):
        log_step(tree_count)
        forest.set_params(n_estimators=tree_count).fit(inputs[:40], targets[:40])
        joblib.dump(forest, path)
    score = round(forest.score(inputs[40:], targets[40:]), 12)  # Threads sum in any order.
    return {"weights": str(forest.feature_importances_.tolist()), "best": score}
