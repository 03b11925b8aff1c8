"""Describe a launch for `history`: its command line, and how it differs from the previous one."""

import contextlib
import json
import re
import shlex
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from sweep.errors import StudyError
from sweep.planning.secrets import mask_secrets
from sweep.store.run_directory import RunDirectory
from sweep.store.snapshot import StoredSnapshot
from sweep.store.study_plan import Launch, StudyPlan

_MASK = "**********"
_MAX_LISTED_COUNT, _MAX_VALUE_LENGTH = 12, 60
_SECRET_NAME = r"(?:pass(?:word|wd|phrase)|secret|token|credentials?|(?:api|[_-])key)"
_ASSIGNED_SECRET = re.compile(
    rf"""(?i)({_SECRET_NAME}["']?\s*[=:]\s*|--[\w-]{{0,40}}{_SECRET_NAME}\s+)"""
    r"""("[^"]*"|'[^']*'|[^\s,}]+)|(://[^\s/:@]+:)[^\s/@]+(?=@)"""
)


def _mask_text(text: str, secrets: Collection[str]) -> str:
    """Return `text` without `secrets`, a URL's password, or a value that is named like a secret."""
    text = str(mask_secrets(text, secrets))
    for secret in secrets:
        text = re.sub(rf"(?<![\w.]){re.escape(secret)}(?![\w.])", _MASK, text)
    return _ASSIGNED_SECRET.sub(lambda match: (match[1] or match[3]) + _MASK, text)


def format_command_line(secrets: Collection[str]) -> str:
    """Return this process's command line, with `secrets` masked."""
    program, *arguments = sys.argv or [""]
    path = Path(program)
    words = [path.parent.name if path.name == "__main__.py" else path.name or "python"]
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if re.fullmatch(rf"(?i)-[\w-]*{_SECRET_NAME}", words[-1]):
            words.append(_MASK)
        elif equals and (value in secrets or re.search(rf"(?i){_SECRET_NAME}$", key)):
            words.append(f"{key}={_MASK}")
        else:
            words.append(_mask_text(argument, secrets))
    return shlex.join(words)


def _format_value(key: str, value: Any, secrets: Collection[str]) -> str:
    if re.search(rf"(?i){_SECRET_NAME}$", key):
        return _MASK
    text = _mask_text(json.dumps(mask_secrets(value, secrets), ensure_ascii=False), secrets)
    half = _MAX_VALUE_LENGTH // 2
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:half]}...{text[-half:]}"


def _iter_differences(old: Any, new: Any, key: str, secrets: Collection[str]) -> Iterator[str]:
    """Yield a line for each key at or under `key` that differs between two studies' settings."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if repr(old) != repr(new):
            yield f"{key}: {_format_value(key, old, secrets)} -> {_format_value(key, new, secrets)}"
        return
    for name in old | new:
        path = f"{key}.{name}" if key else str(name)
        if name not in new:
            yield f"{path}: removed"
        elif name not in old:
            yield f"{path}: added {_format_value(path, new[name], secrets)}"
        else:
            yield from _iter_differences(old[name], new[name], path, secrets)


def _truncate_list(items: list[str]) -> list[str]:
    if len(items) <= _MAX_LISTED_COUNT:
        return items
    return [*items[:_MAX_LISTED_COUNT], f"and {len(items) - _MAX_LISTED_COUNT} more"]


def _list_changed_files(run: RunDirectory, previous: Launch, launch: Launch) -> list[str]:
    """Return the copied files that differ between two launches' snapshots, except the study's."""
    with contextlib.suppress(StudyError):
        old, new = (StoredSnapshot(run.code / item.code) for item in (previous, launch))
        old_files, new_files = old.manifest.list_signatures(), new.manifest.list_signatures()
        keys = old_files.keys() | (() if old.is_format_1 else new_files.keys())
        linked = {
            f"{n}/{r}" for n, t in new.manifest.trees.items() for r, s in t.links.items() if not s
        }
        changed = (key for key in keys - linked if old_files.get(key) != new_files.get(key))
        return sorted(key.partition("/")[2] for key in changed)
    return []


def list_study_changes(old_plan: StudyPlan, new_plan: StudyPlan) -> list[str]:
    """Return a line for each of the first study keys that differ, with secrets masked."""
    secrets = {*old_plan.secrets, *new_plan.secrets}
    old, new = ({"seeds": plan.seeds} | yaml.safe_load(plan.text) for plan in (old_plan, new_plan))
    return _truncate_list(list(_iter_differences(old, new, "", secrets)))


def _iter_setting_changes(run: RunDirectory, previous: Launch, launch: Launch) -> Iterator[str]:
    yield from list_study_changes(previous.plan, launch.plan)
    if (
        (data := launch.plan.data)
        and previous.plan.data
        and previous.plan.data.digest != data.digest
    ):
        yield "data: its content has changed"
    if previous.code != launch.code and (names := _list_changed_files(run, previous, launch)):
        yield f"files: {', '.join(_truncate_list(names))}"
    kept = {(version.stage, value) for version in previous.versions for value in version.kept}
    if names := [v.stage for v in launch.versions if any((v.stage, k) not in kept for k in v.kept)]:
        yield f"kept the results of {', '.join(names)} despite changed code"
    if previous.on != launch.on:
        yield f"on: {previous.on} -> {launch.on}"
    elif keys := [key for key, value in launch.site if value != getattr(previous.site, key)]:
        yield f"site: {', '.join(keys)}"  # The values may hold credentials.
    if previous.detach != launch.detach:
        yield "controller: detached" if launch.detach else "controller: attached"
    if previous.cwd != launch.cwd:
        yield f"working directory: {launch.cwd}"
    if previous.only and not launch.only:
        yield "the whole study, after --only"


def list_launch_changes(run: RunDirectory, previous: Launch | None, launch: Launch) -> list[str]:
    """Return a line for each way in which `launch` differs from `previous`."""
    plan = launch.plan
    if previous:
        lines = list(_iter_setting_changes(run, previous, launch))
    else:
        seeds = _format_value("seeds", plan.seeds, ())
        lines = [f"first launch, on {launch.on}: stages {', '.join(plan.stages)}, seeds {seeds}"]
    old = {(v.stage, v.run): v.generation for v in previous.versions} if previous else {}
    versions = (stage.version for stage in plan.stages.values())
    names = [v.stage for v in versions if v.generation > old.get((v.stage, v.run), v.generation)]
    if names:
        lines.append(f"redo: {', '.join(names)}")
    old_resets = set(map(repr, previous.resets if previous else ()))
    if trial_ids := {record["trial"] for record in launch.resets if repr(record) not in old_resets}:
        lines.append(f"{len(trial_ids)} trials run again")
    if launch.only:
        lines.append(f"only: {_mask_text(' '.join(launch.only), plan.secrets)}")
    return lines
