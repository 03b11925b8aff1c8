"""Validate a study and expand it into a `StudyPlan`, before any job is submitted."""

import pkgutil
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel

from slurm.resources import Resources
from sweep.errors import StudyKeyError, suggest_name
from sweep.hashing import hash_values
from sweep.planning.command_stages import check_sweep, plan_command
from sweep.planning.conditions import UnexpandedSweep, expand_conditions, iter_variants
from sweep.planning.expansion import ExpandedSweep, check_common_points, expand_sweep
from sweep.planning.input_files import InputHasher, hash_data
from sweep.planning.nested_values import flatten_params
from sweep.planning.parameters import PointResolver, get_parameter_model
from sweep.planning.return_values import returns_nothing
from sweep.planning.secrets import mask_secrets
from sweep.planning.stage_name_access import StageNameAccess
from sweep.planning.stage_seeds import list_stage_seeds
from sweep.state.history import pause_garbage_collection
from sweep.store.manifest import Manifest
from sweep.store.project_files import CodeSources, scan_project
from sweep.store.study_plan import CodeVersion, DataInfo, Point, StagePlan, StudyPlan
from sweep.store.user_modules import get_function_name, has_module, import_from, list_user_packages
from sweep.study.key_paths import iter_sampler_functions
from sweep.study.schema import (
    Context,
    Stage,
    Study,
    format_yaml,
    get_watched_metric,
    resolve_select,
)
from sweep.study.validation import add_source_location, validate_model


class PlanWithSources(NamedTuple):
    """A plan, the code that it was validated against, and the names that a report may use."""

    plan: StudyPlan
    manifest: Manifest
    parameter_names: dict[str, set[str]]
    """Each stage's dotted parameter names, those of its upstream stages included."""


def _import_function(name: str, key: str) -> Callable[..., Any]:
    module, colon, attribute = name.partition(":")
    if not colon or not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        raise StudyKeyError(key, f"write it as module:function, like train:fit, not {name}")
    if module in ("sweep", "slurm"):
        raise StudyKeyError(key, f"{module} is a package of the harness; rename your module")
    try:
        function = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        location = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
        cause = f"{type(error).__name__}: {error}{location}"
        raise StudyKeyError(key, f"cannot import {name}: {cause}") from None
    if not callable(function):
        raise StudyKeyError(key, f"{name} is not a function")
    return function


def prepare_data(
    source: str, prepare: str | None, run_path: Path, previous: DataInfo | None
) -> tuple[DataInfo, str]:
    """Convert `source` to a path with the `module:function` `prepare`, and hash its content.

    Return it with the hash of its metadata. What the run's trials have created in it is left out.
    """
    function = _import_function(prepare, "prepare") if prepare else Path
    try:
        path = Path(function(source)).resolve()
        if not path.exists():
            raise ValueError(f"there is no file or directory {source}")
        digest, metadata = hash_data(path, run_path, previous.digest if previous else None)
        return DataInfo(source=source, prepare=prepare, path=str(path), digest=digest), metadata
    except (OSError, ValueError) as error:
        raise StudyKeyError("data", str(error)) from None


def _merge_resources(layers: dict[str, dict[str, Any] | Resources]) -> Resources:
    """Return the merged `layers`, which are by the key of their section. A later one wins."""
    merged: dict[str, Any] = {}
    prefixes: dict[str, str] = {}
    for prefix, layer in layers.items():
        values = layer if isinstance(layer, dict) else layer.model_dump(exclude_unset=True)
        merged |= values
        prefixes |= dict.fromkeys(values, prefix)
    try:
        return validate_model(Resources, merged)
    except StudyKeyError as error:
        prefix = prefixes.get(error.key, next(p for p in reversed(layers) if layers[p]))
        raise StudyKeyError(f"{prefix}.resources.{error.key}".strip("."), error.message) from None


def _collect_upstream_params(sweep: UnexpandedSweep, plans: dict[str, StagePlan]) -> dict[str, Any]:
    """Return `Context.upstream` for `sweep`."""
    params, pending = {}, list(sweep.parents.items())
    for name, indices in pending:
        if name not in params:
            sweeps = plans[name].sweeps
            params[name] = [point.params for index in indices for point in sweeps[index].points]
            first = sweeps[indices[0]]
            pending += [(n, first.gathered.get(n, (i,))) for n, i in first.parents.items()]
    return params


def _check_backfill(stage: Stage, sweeps: list[ExpandedSweep], key: str) -> None:
    """Raise StudyKeyError if the `backfill` of `stage` names a parameter that no point has."""
    points = (point for sweep in sweeps for point in sweep.points) if stage.backfill else ()
    names = {name: None for point in points for name in flatten_params(point.params)}
    if unknown := sorted(flatten_params(stage.backfill).keys() - names):
        hint = suggest_name(unknown[0], names)
        raise StudyKeyError(f"{key}.{unknown[0]}", f"no trial has this parameter; {hint}")


class _Planner:
    """Plans the stages of one study in topological order."""

    def __init__(self, study: Study, data: DataInfo | None) -> None:
        self._study, self._data_path = study, Path(data.path) if data else None
        self._hasher = InputHasher()
        self.secrets: set[str] = set()
        self.plans: dict[str, StagePlan] = {}
        self.parameter_names: dict[str, set[str]] = {}
        self._expanded: dict[str | None, list[ExpandedSweep]] = {}

    def _expand_sweep(
        self, name: str, sweep: UnexpandedSweep, model: type[BaseModel] | None, context: Context
    ) -> ExpandedSweep:
        """Return `sweep` of the stage `name`, with points that `model` has validated."""

        def resolve(resolver: PointResolver, values: dict[str, Any]) -> Point:
            return resolver.resolve_point(model, values, self._hasher, self.secrets)

        stage, names = self._study.stages[name], self.parameter_names.setdefault(name, set())
        resolver = PointResolver(
            *(sweep.fixed, sweep.conditions, context, f"stages.{name}", sweep.origins, sweep.paths),
            inherited=dict.fromkeys(sweep.inherited),
            backfill=sweep.backfill,
        )
        source = None if sweep.source is None else self._expanded[stage.params_from][sweep.source]
        expanded = expand_sweep(sweep, stage, resolver, resolve, source)
        names.update(sweep.origins, flatten_params(expanded.points[0].params))
        names.update(*(self.parameter_names[parent] for parent in sweep.parents))
        return expanded

    def add_stage(self, name: str, run: str, unexpanded: list[UnexpandedSweep]) -> None:
        """Plan the stage `name`, whose function is the `module:function` `run`."""
        stage, key = self._study.stages[name], f"stages.{name}"
        command = None if stage.run else plan_command(self._study, name)
        function = None if command else _import_function(run, f"{key}.run")
        try:
            model = get_parameter_model(function) if function else None
        except (NameError, SyntaxError, TypeError) as error:
            raise StudyKeyError(f"{key}.run", str(error)) from None
        if stage.search is not None and not any(sweep.space for sweep in unexpanded):
            raise StudyKeyError(f"{key}.search", "a searcher needs a space to search")
        layers = {"": self._study.resources, key: stage.resources}
        variant_resources = {
            variant_key: _merge_resources(
                layers | ({variant_key: variant.resources} if label else {})
            )
            for label, variant, variant_key in iter_variants(stage, key)
        }
        resources = variant_resources[unexpanded[0].variant_key]
        is_shared = any(each.shared_process for each in variant_resources.values())
        if is_shared and not getattr(model, "supports_shared_process", False):
            message = "only the built-in finetune and head stages can share a process; use pack"
            raise StudyKeyError(f"{key}.resources.shared_process", message)
        watched = get_watched_metric(stage.select, stage.stop, stage.scheduler is not None)
        seeds = list_stage_seeds(self._study, name)
        sweeps = []
        for sweep in unexpanded:
            upstream = _collect_upstream_params(sweep, self.plans)
            own = variant_resources[sweep.variant_key]
            context = Context(self._data_path, tuple(seeds) or (0,), own.ranks, upstream, watched)
            if command:
                check_sweep(command, sweep, context, key)
            sweeps.append(self._expand_sweep(name, sweep, model, context))
            if own is not resources and own != resources:
                plan = sweeps[-1].plan.model_copy(update={"resources": own})
                sweeps[-1] = sweeps[-1]._replace(plan=plan)
        unexpanded[0].exclusions.check_all_matched()
        _check_backfill(stage, sweeps, f"{key}.backfill")
        if stage.select and stage.select.over:
            check_common_points(sweeps, stage.select.over, f"{key}.select.over")
        self._expanded[name] = sweeps
        scheduler = packed = milestones = None
        if stage.scheduler is not None and stage.select:
            from sweep.planning import ray_tune

            packed = ray_tune.read_scheduler(stage.scheduler, stage.select, f"{key}.scheduler")
            scheduler = hash_values(ray_tune.describe_settings(stage.scheduler))
            milestones = ray_tune.list_milestones(packed)
        self.plans[name] = StagePlan(
            name=name,
            version=CodeVersion(stage=name, run=run),
            command=command,
            select=resolve_select(stage.select, stage.stop),
            stop=stage.stop,
            scheduler=scheduler,
            packed_scheduler=packed,
            milestones=milestones,
            returns_nothing=function is None or returns_nothing(function),
            seeds=None if seeds == self._study.seeds else seeds,
            params_from=stage.params_from,
            gather=stage.gather,
            parallel=stage.parallel,
            resources=resources,
            stall=None if stage.stall is None else f"{stage.stall:f}s",  # type: ignore[arg-type]
            sweeps=[sweep.plan for sweep in sweeps],
        )


def _find_functions(study: Study) -> tuple[dict[str, str], list[Path]]:
    """Return each stage's `module:function`, and the user's directories that contain them."""
    functions: dict[str, str] = {}
    paths: list[Path | None] = []
    for name, stage in study.stages.items():
        if stage.run is None:
            command = plan_command(study, name)
            functions[name] = command.name
            paths.append(Path(command.directory))
            continue
        try:
            functions[name], directory = get_function_name(stage.run)
        except ValueError as error:
            raise StudyKeyError(f"stages.{name}.run", str(error)) from None
        paths.append(directory)
    names = [*functions.values(), study.prepare, *iter_sampler_functions(study.stages)]
    modules = [name.partition(":")[0] for name in names if name]
    directories = study._directories or [Path.cwd()]
    paths += [path for path in directories if any(has_module(path, name) for name in modules)]
    return functions, [path for path in dict.fromkeys(paths) if path]


def _format_study(study: Study, secrets: set[str]) -> str:
    """Return `study` as YAML, with `secrets` masked."""
    text = study.as_yaml()
    return format_yaml(mask_secrets(yaml.safe_load(text), secrets)) if secrets else text


def _find_sources(
    study: Study, functions: dict[str, str], import_paths: list[Path], data: DataInfo | None
) -> CodeSources:
    """Return where the code of `study` is. `import_paths` must be on `sys.path`."""
    names = [*functions.values(), *filter(None, [study.prepare])]
    stage_packages = {name.partition(":")[0].partition(".")[0] for name in names}
    directory = study._directories[0] if study._directories else Path.cwd()
    return CodeSources(
        anchor=import_paths[0] if import_paths else directory,
        study_directory=directory,
        import_paths=import_paths,
        packages=list_user_packages(stage_packages),
        stage_packages=stage_packages,
        patterns=study.code,
        study_files=study._files,
        data=Path(data.path) if data else None,
    )


def build_plan(study: Study, run_path: Path, previous_data: DataInfo | None) -> PlanWithSources:
    """Validate and expand `study`, except its `report`. Raise StudyError if it is invalid."""
    with add_source_location(study._locations):
        functions, import_paths = _find_functions(study)
        unexpanded, data, metadata = expand_conditions(study), None, ""
        with import_from(import_paths):
            if study.data is not None:
                data, metadata = prepare_data(
                    str(study.data), study.prepare, run_path, previous_data
                )
            planner = _Planner(study, data)
            with pause_garbage_collection():
                for name, sweeps in unexpanded.items():
                    planner.add_stage(name, functions[name], sweeps)
            manifest = scan_project(_find_sources(study, functions, import_paths, data), run_path)
    access = StageNameAccess(manifest)
    stages = {
        name: stage.model_copy(update={"reads_name": access.may_read_name(stage.version.run)})
        for name, stage in planner.plans.items()
    }
    copied = ("name", "seeds", "checkpoint_seconds", "retries", "budget", "report")
    fields = {name: getattr(study, name) for name in copied}
    text, secrets = _format_study(study, planner.secrets), tuple(sorted(planner.secrets))
    plan = StudyPlan(**fields, data=data, stages=stages, text=text, secrets=secrets)
    return PlanWithSources(plan, manifest._replace(data_metadata=metadata), planner.parameter_names)
