"""Resumable multi-seed sweeps. Each name is imported on first use, so that jobs start quickly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slurm.resources import Resources as Resources
    from slurm.site import Site as Site
    from sweep.commands.cancel import cancel as cancel
    from sweep.commands.cancel import cancel_trials as cancel_trials
    from sweep.commands.clean import clean as clean
    from sweep.commands.doctor.checks import check_site as check_site
    from sweep.commands.doctor.findings import Finding as Finding
    from sweep.commands.launch import resume as resume
    from sweep.commands.launch import run as run
    from sweep.commands.launch import take_over as take_over
    from sweep.commands.launch_history import format_history as format_history
    from sweep.commands.launch_history import history as history
    from sweep.commands.plan import plan as plan
    from sweep.commands.stored_study import load_stored_study as load_stored_study
    from sweep.commands.try_trial import try_trial as try_trial
    from sweep.errors import RunError as RunError
    from sweep.errors import StudyError as StudyError
    from sweep.results.api import Results as Results
    from sweep.results.api import report as report
    from sweep.results.best_setting import BestSetting as BestSetting
    from sweep.results.log_stream import follow_logs as follow_logs
    from sweep.results.logs import logs as logs
    from sweep.results.progress import show_status as show_status
    from sweep.results.tensorboard import export_curves as export_curves
    from sweep.results.trial_filter import suggest_filters as suggest_filters
    from sweep.results.trial_list import format_trials as format_trials
    from sweep.results.trial_list import list_trials as list_trials
    from sweep.state.run_status import status as status
    from sweep.study.loader import load_site as load_site
    from sweep.study.loader import load_study as load_study
    from sweep.study.schema import Context as Context
    from sweep.study.schema import Stage as Stage
    from sweep.study.schema import Study as Study
    from sweep.study.schema import Variant as Variant
    from sweep.worker.trial import Input as Input
    from sweep.worker.trial import Trial as Trial

_EXPORTS = {
    "slurm.resources": ["Resources"],
    "slurm.site": ["Site"],
    "sweep.commands.cancel": ["cancel", "cancel_trials"],
    "sweep.commands.clean": ["clean"],
    "sweep.commands.doctor.checks": ["check_site"],
    "sweep.commands.doctor.findings": ["Finding"],
    "sweep.commands.launch": ["resume", "run", "take_over"],
    "sweep.commands.launch_history": ["format_history", "history"],
    "sweep.commands.plan": ["plan"],
    "sweep.commands.stored_study": ["load_stored_study"],
    "sweep.commands.try_trial": ["try_trial"],
    "sweep.errors": ["RunError", "StudyError"],
    "sweep.results.api": ["Results", "report"],
    "sweep.results.best_setting": ["BestSetting"],
    "sweep.results.log_stream": ["follow_logs"],
    "sweep.results.logs": ["logs"],
    "sweep.results.progress": ["show_status"],
    "sweep.results.tensorboard": ["export_curves"],
    "sweep.results.trial_filter": ["suggest_filters"],
    "sweep.results.trial_list": ["format_trials", "list_trials"],
    "sweep.state.run_status": ["status"],
    "sweep.study.loader": ["load_site", "load_study"],
    "sweep.study.schema": ["Context", "Stage", "Study", "Variant"],
    "sweep.worker.trial": ["Input", "Trial"],
}
_MODULE_NAMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_NAMES)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module 'sweep' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_NAMES[name]), name)
