"""The life of a trial's forked process: its imports, its stage function and its exit."""

import faulthandler
import os
import pkgutil
import signal
import sys
import time
import traceback
from typing import Any

from slurm.task import STACK_DUMP_SIGNAL
from sweep.store.messages import ForkCommand, Outcome
from sweep.worker import script_exit
from sweep.worker.command_stage import CommandError, CommandRunner
from sweep.worker.default_group import DefaultGroup
from sweep.worker.preload import Preloader
from sweep.worker.seeding import seed_generators
from sweep.worker.stage_call import create_arguments, describe_error, send_environment
from sweep.worker.stop_signals import StopSignals
from sweep.worker.trial import JobContext
from sweep.worker.trial_imports import TrialImporter
from sweep.worker.trial_monitor import TrialMonitor

_FAILED_EXIT_SECONDS = 5
_INTERRUPTED_EXIT_SECONDS = 30
"""The time for the threads and `atexit` functions of a trial that did not return."""
_SIGNAL_DELAY_SECONDS = 0.05
"""SLURM signals a job's processes one by one, so a child may die before the supervisor knows."""


class TrialRunner:
    """Runs the trial of `fork_command` in this process, and sends its outcome to the supervisor."""

    def __init__(
        self,
        job: JobContext,
        fork_command: ForkCommand,
        preloader: Preloader,
        signals: StopSignals,
        monitor: TrialMonitor,
    ) -> None:
        self._monitor = monitor
        self._job, self._signals, self._pid = job, signals, os.getpid()
        self._command = fork_command["assignment"]["command"]
        self._function_name = job.config.stages[self._command["stage"]].run
        self._module_name = self._function_name.partition(":")[0]
        refused = fork_command["refused"]
        self._importer = TrialImporter(preloader, refused, self._module_name, job.channel)
        self._preloader = preloader

    def run(self) -> None:
        """Run the trial and the steps of a script's exit. The caller then ends the process."""
        faulthandler.register(STACK_DUMP_SIGNAL)
        try:
            self._run_to_completion()
            return
        except BaseException as error:
            self._exit_if_child(error)
            outcome = self._report_error(error)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        is_interrupted = outcome == "interrupted"
        signal.alarm(_INTERRUPTED_EXIT_SECONDS if is_interrupted else _FAILED_EXIT_SECONDS)
        script_exit.run_exit_handlers()
        script_exit.close_files(self._preloader.list_new_modules())

    def _run_to_completion(self) -> None:
        job = self._job
        self._monitor.start()
        function = self._import_stage()
        command, start_time = self._command, time.monotonic()
        self._importer.hooks |= seed_generators(command["seed"])
        trial, *arguments = create_arguments(function, command, job)
        result = trial._finish(self._call_function(function, trial, *arguments))
        script_exit.run_exit_handlers()
        self._monitor.finish(command, job.files.attempt)
        self._send_environment()
        trial.restored = function = None
        del arguments
        script_exit.close_files(self._preloader.list_new_modules())
        (can_end_early,) = job.collectives.merge_flags(self._signals.can_end_early())
        self._monitor.record_files(result, job.files)
        result["busy"] = round(time.monotonic() - start_time, 4)
        if can_end_early and job.task.node:
            time.sleep(_SIGNAL_DELAY_SECONDS)
        job.channel.send({"e": "end", "result": result, "has_finished": not can_end_early})

    def _import_stage(self) -> Any:
        """Import the stage's function as a script of its own would, and join the other ranks."""
        if command := self._job.config.stages[self._command["stage"]].command:
            directory = self._monitor.get_frozen_path(command.directory)
            return lambda trial: CommandRunner(trial, directory).run()
        importer = self._importer
        sys.argv = [self._module_name.replace(".", "/") + ".py"]
        sys.meta_path.insert(0, importer)
        importer.hooks |= seed_generators(self._command["seed"])
        group = None
        if self._job.config.resources.ranks > 1:
            stall_seconds = self._job.config.stages[self._command["stage"]].stall
            group = DefaultGroup(self._job, stall_seconds, importer.end_stage_import)
            importer.hooks["torch.distributed"] = group.wrap_init_function
        function = pkgutil.resolve_name(self._function_name)
        if group:
            group.ensure_initialised()
        importer.end_stage_import()
        return function

    def _call_function(self, function: Any, *arguments: Any) -> Any:
        """Return the result of `function`. `sys.exit(0)` counts as returning None."""
        try:
            returned = function(*arguments)
        except SystemExit as exit_request:
            if exit_request.code not in (0, None):
                raise
            returned = None
        self._exit_if_child(SystemExit())
        return returned

    def _exit_if_child(self, error: BaseException) -> None:
        """End a process that the stage made with `os.fork`, and that has left it with `error`."""
        if os.getpid() != self._pid:
            code = error.code if isinstance(error, SystemExit) else 1
            if not isinstance(error, SystemExit):
                traceback.print_exception(error)
            script_exit.run_exit_handlers()
            script_exit.close_files(self._preloader.list_new_modules())
            os._exit(code if isinstance(code, int) else int(code is not None))

    def _report_error(self, error: BaseException) -> Outcome:
        if isinstance(error, CommandError) and error.signal_number == signal.SIGKILL:
            signal.raise_signal(signal.SIGKILL)  # The supervisor checks whether memory ran out.
        result = describe_error(error, self._job)
        self._send_environment()
        self._job.channel.send({"e": "end", "result": result, "has_finished": False})
        return result["outcome"]

    def _send_environment(self) -> None:
        channel = self._job.channel
        if requests := self._importer.list_requests():
            channel.send({"e": "imports", "requests": requests})
        send_environment(self._job)
