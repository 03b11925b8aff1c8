"""The batch script of a job, which submitit formats."""

import shlex
import sys

import submitit

from slurm.backend import Batch
from slurm.flags import Flags
from slurm.job_request import JobRequest
from slurm.site import Site
from slurm.variables import get_forwarded_variables

_TASK_PROGRAM = "import sys, slurm.task; slurm.task.run_entry_point(*sys.argv[1:])"

_UNBIND_GPUS = "unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND SLURM_GPU_BIND"
"""With `--gpu-bind=none` instead, SLURM 22.05 would leave CUDA_VISIBLE_DEVICES unset."""


class _ScriptFormatter(submitit.SlurmExecutor):
    """Formats the script of a plain command.

    submitit's own command waits for a pickle that is renamed once sbatch has printed the job id, so
    its job cannot start after a submission that timed out.
    """

    def format_script(self, command: str) -> str:
        """Return the script that runs the shell text `command` under srun."""
        return self._make_submission_file_text(command, uid="")


def _list_setup_lines(request: JobRequest, batch: Batch, *, is_controller: bool) -> list[str]:
    """Return the shell lines before srun: the site's `setup`, and the variables of the tasks."""

    def format_exports(variables: dict[str, str]) -> list[str]:
        return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]

    entry, variables = batch.build_import_variables()
    # The supervisor must survive a trial that runs out of memory, to record it.
    variables["SLURM_OOM_KILL_STEP"] = "0"
    variables["FSAUG_NODE_GPUS"] = str(request.count_node_gpus())
    return [
        *format_exports(get_forwarded_variables(submits_jobs=is_controller)),
        *request.settings.setup,
        *format_exports(variables),
        *([_UNBIND_GPUS] if request.has_implied_gpu_binding() else []),
        f"export PYTHONPATH={shlex.quote(entry)}${{PYTHONPATH:+:$PYTHONPATH}}",
        "export FSAUG_SCRIPT_NODE=$SLURMD_NODENAME",
        f"fsaug_arguments=({shlex.join(batch.arguments)})",
    ]


def format_job_script(site: Site, batch: Batch, *, is_controller: bool) -> str:
    """Return the script of `batch`, which is an array if it has several jobs.

    With `is_controller`, a job stays pending until the other jobs of its name have ended.
    """
    request = JobRequest(site, batch.resources, is_controller=is_controller)
    flags: Flags = {"job-name": batch.name, "chdir": str(batch.working_directory)}
    flags |= request.build_sbatch_flags() | ({"dependency": "singleton"} if is_controller else {})
    if batch.excluded_nodes:
        nodes = [flags.get("exclude"), *batch.excluded_nodes]
        flags["exclude"] = ",".join(str(names) for names in nodes if names)
    formatter = _ScriptFormatter(batch.log_directory)
    formatter.update_parameters(
        **dict.fromkeys(["job_name", "nodes", "time", "wckey"]),
        array_parallelism=len(batch.arguments),
        stderr_to_stdout=True,
        additional_parameters=flags,
        setup=_list_setup_lines(request, batch, is_controller=is_controller),
        srun_args=[
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in request.build_srun_flags().items()
            if value
        ],
    )
    if len(batch.arguments) > 1:
        formatter.parameters["map_count"] = len(batch.arguments)
    python = request.settings.python or shlex.quote(sys.executable)
    options = shlex.join(["-P", "-u", "-c", _TASK_PROGRAM, batch.entry_point])
    argument = '"${fsaug_arguments[${SLURM_ARRAY_TASK_ID:-0}]}"'
    omitted = {f"#SBATCH --{name}=False" for name, value in flags.items() if value is False}
    lines = formatter.format_script(f"{python} {options} {argument}").split("\n")
    return "\n".join(line for line in lines if line not in omitted)
