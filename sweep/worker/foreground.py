"""Run a `LocalTrial` of a planned stage in this process, on the live code."""

import contextlib
import os
import pdb
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from slurm.process_group import get_rank_variables
from sweep.errors import RunError
from sweep.planning.model_input import build_model
from sweep.planning.parameters import get_parameter_model
from sweep.store.messages import Metrics
from sweep.store.study_plan import Point, StagePlan
from sweep.worker.command_metrics import InvalidMetricsError
from sweep.worker.command_stage import CommandError, CommandRunner
from sweep.worker.default_group import DefaultGroup
from sweep.worker.local_trial import LocalTrial
from sweep.worker.preload import Preloader
from sweep.worker.seeding import seed_generators
from sweep.worker.trial_imports import TrialImporter

_POST_MORTEM_DIRECTORY = Path(__file__).with_name("post_mortem")


@contextlib.contextmanager
def _set_variables(variables: Mapping[str, str]) -> Iterator[None]:
    previous = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(previous)


def _build_variables(trial: LocalTrial, stage: StagePlan, *, debug: bool) -> dict[str, str]:
    variables = {}
    if stage.resources.ranks > 1:
        variables = get_rank_variables(trial._job.task, trial._job.config.resources)
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    if stage.command and debug:
        paths = filter(None, [str(_POST_MORTEM_DIRECTORY), os.environ.get("PYTHONPATH")])
        variables |= {"PYTHONPATH": os.pathsep.join(paths), "HYDRA_FULL_ERROR": "1"}
    return variables


def _call_function(trial: LocalTrial, stage: StagePlan, point: Point) -> Any:
    """Import and call the function of `stage`, with the seeds and process group of a job."""
    module_name = stage.version.run.partition(":")[0]
    importer = TrialImporter(Preloader(), (), module_name, trial.channel)
    importer.end_stage_import()  # It only calls its hooks then, and never restarts the process.
    importer.hooks |= seed_generators(trial.seed)
    arguments, sys.argv = sys.argv, [module_name.replace(".", "/") + ".py"]
    sys.meta_path.insert(0, importer)
    try:
        function = pkgutil.resolve_name(stage.version.run)
        if stage.resources.ranks > 1:
            import torch.distributed

            group = DefaultGroup(trial._job, None, importer.end_stage_import)
            group.wrap_init_function(torch.distributed)
            group.ensure_initialised()
        model_input = trial.params if point.model_input is None else point.model_input
        model = get_parameter_model(function)
        importer.hooks |= seed_generators(trial.seed)
        return function(trial, *([build_model(model, model_input)] if model else []))
    except SystemExit as exit_request:
        if exit_request.code not in (0, None):
            raise
        return None
    finally:
        sys.argv = arguments
        sys.meta_path.remove(importer)


def run_in_foreground(trial: LocalTrial, stage: StagePlan, point: Point, *, debug: bool) -> Metrics:
    """Run `trial`, and return the metrics that a run would record for it.

    Raises:
        RunError: The trial has failed. With `debug`, the debugger was opened first.
    """
    returned = None
    try:
        with _set_variables(_build_variables(trial, stage, debug=debug)):
            if stage.command:
                CommandRunner(trial, stage.command.directory).run()
            else:
                returned = _call_function(trial, stage, point)
            result = trial._finish(returned)
    except (CommandError, InvalidMetricsError) as error:
        raise RunError(str(error)) from None
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_globals["__name__"] == __name__:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        if debug:
            pdb.post_mortem(frames)
        raise RunError(f"the trial raised {type(error).__name__}: {error}") from None
    if result["outcome"] != "done":
        raise RunError(result["error"])
    is_best = stage.select and stage.select.at == "best"
    return result["metrics"] | (result["reports"].get("best", {}) if is_best else {})
