"""The text that states the result of the paired test, in the report and on the terminal."""

from typing import Any

from fsaug.augment.paired_test import MIN_DISCORDANT_PAIRS, Comparison

_OPENING_SENTENCES = {
    "better": "Generated images helped.",
    "worse": "Generated images did harm.",
    "no detectable difference": "Generated images made no detectable difference.",
}
NO_GENERATOR_SENTENCE = (
    "No images are generated: a generator needs two plentiful classes, --source or --pretrained."
)


def format_conclusion(scarce: Comparison | None, plentiful: Comparison | None) -> list[str]:
    """Return the sentences that open the report. The first is the outcome for `scarce`."""
    if scarce is None:
        return ["Not measured: no fold scored an image of a scarce class."]
    difference = scarce.difference
    sentences = [
        _OPENING_SENTENCES[scarce.verdict],
        f"On {scarce.images:,} held-out images of the scarce classes, accuracy was "
        f"{scarce.baseline.value:.1f}% without generated images and "
        f"{scarce.augmented.value:.1f}% with them: {difference.value:+.1f} points "
        f"(95% interval {difference.low:+.1f} to {difference.high:+.1f}; {scarce.gained} gained, "
        f"{scarce.lost} lost, p = {scarce.p:.2g}).",
    ]
    if scarce.images < MIN_DISCORDANT_PAIRS:
        sentences.append(
            f"With fewer than {MIN_DISCORDANT_PAIRS} images, no difference can be detected."
        )
    elif scarce.verdict == "no detectable difference":
        sentences.append("Any gain or loss inside that interval remains possible.")
    if plentiful and plentiful.verdict != "no detectable difference":
        sentences.append(
            f"The plentiful classes did {plentiful.verdict} with generated images, by "
            f"{abs(plentiful.difference.value):.1f} points."
        )
    return sentences


def format_choice(candidate: dict[str, Any]) -> str:
    """Return the sentence about classifier.pt, whose row in report.json is `candidate`."""
    accuracies = [
        f"{candidate[group]:.1f}% on the {group} classes"
        for group in ("scarce", "plentiful")
        if candidate[group] is not None
    ]
    return (
        f"classifier.pt is {candidate['description']}. "
        f"Cross-validated accuracy: {', '.join(accuracies) or 'none'}."
    )
