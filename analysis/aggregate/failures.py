"""Grouping of failed and diverged trials by cause."""

import re
from collections import defaultdict
from dataclasses import dataclass

from analysis.formatting import summarise_error
from analysis.records import Study, Trial

_MAX_DETAILED_COUNT = 50
_NUMBER = re.compile(
    r"(?P<code>(?:signal|status|code|errno|error) ?-?\d+)"
    r"|0x[0-9a-f]+|\b(?=[a-f]*\d)[0-9a-f]{8,}\b"
    r"|\d[\d.,]*(?:e[-+]?\d+)?(?: ?(?:[kmgt]i?b|bytes)\b)?",
    re.IGNORECASE,
)
_NAME = re.compile(r"'[^']*'|\"[^\"]*\"|\S*/\S*")


@dataclass(frozen=True)
class FailureGroup:
    """The trials of one stage that failed for one cause."""

    stage: str
    message: str
    """The first line of the first trial's error."""
    trials: list[Trial]


def group_failures(study: Study) -> list[FailureGroup]:
    """Return every cause of failure in `study`, the most frequent first.

    Errors have one cause if their first lines differ only in numbers other than exit codes. If
    that leaves more than 50 causes, paths and quoted names are ignored too.
    """
    metrics = {stage.name: stage.select_metric for stage in study.stages}
    failures = [
        (trial, summarise_error(trial.error) or "no message")
        if trial.status == "failed"
        else (trial, f"diverged: no finite {metrics[trial.stage] or 'result'}")
        for trial in {trial.id: trial for trial in study.trials}.values()
        if trial.status in ("failed", "diverged")
    ]
    causes = [_NUMBER.sub(lambda match: match["code"] or "#", message) for _, message in failures]
    if len(set(causes)) > _MAX_DETAILED_COUNT:
        causes = [_NAME.sub("#", cause) for cause in causes]
    groups: dict[tuple[str, str], list[tuple[Trial, str]]] = defaultdict(list)
    for (trial, message), cause in zip(failures, causes, strict=True):
        groups[trial.stage, cause].append((trial, message))
    return [
        FailureGroup(stage, members[0][1], [trial for trial, _ in members])
        for (stage, _), members in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]
