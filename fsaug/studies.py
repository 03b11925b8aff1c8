"""The presets, and a study loader that resolves their names."""

from collections.abc import Sequence
from pathlib import Path

import sweep

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.yaml"))}
"""The study file of each preset, by name."""


def find_preset(name: str) -> Path:
    """Return the study file of the preset `name`, or raise StudyError."""
    if name not in PRESETS:
        raise sweep.StudyError(f"there is no preset {name}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]


def load_study(
    source: str | Path, overrides: Sequence[str] = (), *, data: str | Path | None = None
) -> sweep.Study:
    """Load a preset, a study file that may extend one, or the study of a run.

    Args:
        source: The name of a preset, or the path of a YAML file or of a run directory.
        overrides: `KEY=VALUE` strings with dotted keys, such as `seeds=[0,1]`.
        data: The name or path of a data set, which replaces the study's `data`.

    Returns:
        The study, for `sweep.run` or `sweep.plan`.

    Raises:
        sweep.StudyError: `source` does not exist, or the study or an override is invalid.
    """
    path = Path(source).expanduser()
    if path.is_dir() and (str(source) not in PRESETS or (path / "run.json").exists()):
        return sweep.load_stored_study(source, overrides, data=data)
    return sweep.load_study(source, overrides, data=data, presets=PRESETS)


def is_augmentation(results: sweep.Results) -> bool:
    """Return whether `results` is a run of `fsaug augment`."""
    return results.functions.get("split") == "fsaug.stages.scarce.split:split"
