"""What the stages leave for `outputs`, which must not import them and so torch."""

PREDICTIONS = "predictions.npz"
CLASSIFIERS = {"baseline": "classifier-baseline.pt", "augmented": "classifier.pt"}
