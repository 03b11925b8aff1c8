"""The sbatch and srun flags that request a job's resources in the form that a site accepts."""

import math
import os
import re

from slurm.backend import JobRejectedError
from slurm.flags import TASK_COUNT_FLAGS, Flags, merge_flags, requests_gpus
from slurm.resources import Resources, parse_seconds
from slurm.site import JobSettings, Site
from slurm.variables import WARNING_SIGNAL_VARIABLE, read_variable_flags


class JobRequest:
    """The request for one job with `resources` on `site`, under the user's variables."""

    def __init__(self, site: Site, resources: Resources, *, is_controller: bool = False) -> None:
        self._site, self._resources = site, resources
        self._node_ranks = resources.ranks // resources.nodes
        self.settings: JobSettings = site.get_job_settings(
            "controller" if is_controller else "gpu" if resources.gpu_count else "cpu",
            read_variable_flags(site),
        )
        if resources.partition:
            flags = self.settings.flags | {"partition": resources.partition}
            self.settings = self.settings._replace(flags=flags)

    def count_node_gpus(self) -> int:
        """Return the GPUs that the job gets on each node; 0 if its trials use none."""
        resources = self._resources
        if not (required_count := resources.gpu_count * self._node_ranks):
            return 0
        factors = {"gpus": 1 / resources.nodes, "gres": 1, "gpus-per-node": 1}
        factors |= dict.fromkeys(["gpus-per-task", "tres-per-task"], self._node_ranks)
        for name, value in self.settings.flags.items():
            if isinstance(value, str) and name in factors and requests_gpus(name, value):
                items = (item for item in value.split(",") if requests_gpus(name, item))
                counts = (re.search(r"(?:^|[:=])(\d+)$", item) for item in items)
                return int(factors[name] * sum(int(count[1]) if count else 1 for count in counts))
        return self._site.node_gpus or required_count

    def count_gpu_groups(self) -> int:
        """Return how many trials can each have GPUs of their own in the job; at least 1."""
        if self._resources.ranks > 1 or not self._resources.gpu_count:
            return 1
        return max(1, self.count_node_gpus() // self._resources.gpu_count)

    def fit_resources(self) -> Resources:
        """Return the job's resources, given a stage's: `pack` covers all of the job's GPUs.

        Raise JobRejectedError if the site's settings give the job less than one trial needs.
        """
        resources, flags = self._resources, self.settings.flags
        if (count := self.count_node_gpus()) < resources.gpu_count * self._node_ranks:
            raise JobRejectedError(
                f"a trial needs {resources.gpu_count * self._node_ranks} GPUs on each node, and "
                f"the site's settings give {count}; a GPU flag with the value true is computed"
            )
        for name, count in self._get_task_counts().items():
            if isinstance(value := flags.get(name), str) and int(value) < count:
                raise JobRejectedError(f"a trial needs --{name}={count}, but the site sets {value}")
        limit = flags.get("time")
        changes = {
            "gpus": resources.gpu_count,
            "pack": resources.pack * self.count_gpu_groups(),
            "time": parse_seconds(limit) if isinstance(limit, str) else resources.time,
        }
        return resources.model_copy(update=changes)

    def _get_task_counts(self) -> dict[str, int]:
        counts = self._resources.nodes, self._resources.ranks, self._node_ranks
        return dict(zip(TASK_COUNT_FLAGS, counts, strict=True))

    def _compute_flag_values(self) -> Flags:
        """Return each form of each request; False for a GPU flag if the job needs no GPU."""
        resources, node_gpus = self._resources, self.count_node_gpus()
        process_count = self.count_gpu_groups() if resources.shared_process else resources.pack
        task_cpus, minutes = resources.cpus * process_count, math.ceil(resources.time / 60)
        node_memory = resources.memory * process_count * self._node_ranks
        gpu_type = f"{self._site.gpu_type}:" if self._site.gpu_type else ""
        signal_name = os.environ.get(WARNING_SIGNAL_VARIABLE, "USR2")
        gpu_values = {
            "gres": f"gpu:{gpu_type}{node_gpus}",
            "gpus": f"{gpu_type}{node_gpus * resources.nodes}",
            "gpus-per-node": f"{gpu_type}{node_gpus}",
            "gpus-per-task": f"{gpu_type}{node_gpus // self._node_ranks}",
            "mem-per-gpu": f"{math.ceil(node_memory / (node_gpus or 1))}M",
            "cpus-per-gpu": str(math.ceil(task_cpus * self._node_ranks / (node_gpus or 1))),
        }
        return {
            **{name: str(count) for name, count in self._get_task_counts().items()},
            **{name: bool(node_gpus) and value for name, value in gpu_values.items()},
            "cpus-per-task": str(task_cpus),
            "mem": f"{node_memory}M",
            "mem-per-cpu": f"{math.ceil(resources.memory / resources.cpus)}M",
            "time": str(minutes),
            "signal": f"{signal_name}@{min(120, minutes * 10)}",
        }

    def build_sbatch_flags(self) -> Flags:
        """Return the generated flags, as the site's flags replace or remove them."""
        values = self._compute_flag_values()
        names = ["nodes", "ntasks-per-node", "cpus-per-task", "mem", "gres", "time", "signal"]
        if self.settings.flags.get("ntasks-per-node") is False:
            names.append("ntasks")
        overrides = {
            name: values.get(name, True) if value is True or (value and name == "time") else value
            for name, value in self.settings.flags.items()
        }
        if not self.count_node_gpus() and not any(requests_gpus(*f) for f in overrides.items()):
            overrides = {n: value for n, value in overrides.items() if not n.endswith("-per-gpu")}
        return merge_flags({name: values[name] for name in names}, overrides)

    def build_srun_flags(self) -> Flags:
        """Return the flags of the job's one step, as the site's `srun_flags` change them."""
        sbatch_flags = self.build_sbatch_flags()
        flags: Flags = {name: str(count) for name, count in self._get_task_counts().items()}
        flags |= {
            "export": "ALL",  # After sbatch's --export=NONE, srun would pass no variables on.
            "kill-on-bad-exit": "1",
            # srun does not inherit this from sbatch in every version.
            "cpus-per-task": sbatch_flags.get("cpus-per-task", False),
        }
        return flags | self.settings.srun_flags

    def has_implied_gpu_binding(self) -> bool:
        """Return whether srun would show each of a node's ranks only its own GPUs, unasked.

        NCCL's P2P and shared-memory transports open the GPUs of the node's other ranks.
        """
        sbatch_flags = self.build_sbatch_flags()
        is_bound = sbatch_flags.keys() & {"gpus-per-task", "tres-per-task"}
        is_stated = (sbatch_flags | self.settings.srun_flags).keys() & {"gpu-bind", "tres-bind"}
        return bool(self.count_node_gpus() and self._node_ranks > 1 and is_bound and not is_stated)
