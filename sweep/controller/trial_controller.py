"""One step of the controller: read the journals, write the ledger, and assign ready trials."""

import contextlib
import shutil
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from slurm.resources import Resources
from sweep.controller import job_allocation as allocation
from sweep.controller import recovery
from sweep.controller.budget import BudgetGuard
from sweep.controller.cancellation import withdraw_cancelled_trials
from sweep.controller.job_pool import JobPool
from sweep.controller.obsolete_jobs import stop_obsolete_jobs
from sweep.controller.status_writer import StatusWriter
from sweep.controller.study_part import StudyPart
from sweep.controller.trial_queue import TrialQueue
from sweep.controller.trial_resources import ResourceChooser
from sweep.file_system import list_directory
from sweep.results.selected_links import SelectedLinks
from sweep.state.job_state import Attempt, Job, JobUpdates
from sweep.state.seeded_sweep import SeededSweep, TrialNode
from sweep.state.trial_graph import TrialGraph
from sweep.store.cancellations import read_cancelled_keys
from sweep.store.lease import Lease
from sweep.store.messages import InputReference, LedgerRecord, RunCommand, StopDecision

if TYPE_CHECKING:
    from sweep.controller.adaptive_search import SweepScheduler, SweepSearcher

_WARMUP_SECONDS = 2.0


class Controller:
    """Assigns a launch's trials to jobs.

    All of its state can be rebuilt from the run directory, so it may be killed at any point.
    """

    def __init__(self, lease: Lease, pool: JobPool, log: Callable[[str], None]) -> None:
        self._lease, self.pool, self._log, self._history = lease, pool, log, pool.history
        stages = pool.launch.plan.stages
        self._chooser, self.budget = ResourceChooser(pool.backend), BudgetGuard(pool)
        self._queues = {name: TrialQueue() for name in stages}
        self._snapshot = lease.run.code / pool.launch.code
        self._schedulers: dict[SeededSweep, SweepScheduler] = {}
        self._searchers: dict[SeededSweep, SweepSearcher] = {}
        self._unwritten_records: list[LedgerRecord] = []
        self._new_results: list[Attempt] = []
        self._unsent_decisions: dict[Attempt, StopDecision] = {}
        self._unconfirmed_nodes: list[TrialNode] = []
        """Trials taken from a queue. They return to it unless the next read shows their job."""
        self._running_since: dict[Attempt, float] = {}
        self._paused_until, self._pause_seconds = 0.0, 2.0
        self._status_writer = StatusWriter(pool.launch.number)
        self._links = SelectedLinks()
        self.part = StudyPart(pool.launch.part)
        updates, _ = self._history.refresh()
        self._history.reset_trials(pool.launch.resets)
        recovery.reset_lost_results(self._history, pool.backend.timing.file_delay, log)
        self._build_graph()
        self._apply_updates(updates)

    def _build_graph(self) -> None:
        """Expand the plan from the history, and discard the state of an earlier graph."""
        cancelled_keys = read_cancelled_keys(self._history.run)
        self.graph = TrialGraph(self.pool.launch.plan, self._history, cancelled_keys)
        self._graph_revision = self._history.revision
        self._schedulers.clear()
        self._searchers.clear()
        self._unconfirmed_nodes.clear()
        for queue in self._queues.values():
            queue.clear()

    def step(self) -> bool:
        """Run one iteration, and return whether work remains. It can be repeated after ENOSPC."""
        self._lease.check_current()
        self._read_updates(journals=True)
        while self._write_ledger():
            self._read_updates()
        self._send_stop_decisions()
        withdraw_cancelled_trials(self.graph, self.pool)
        self.pool.refresh()
        self._read_updates()
        self._write_ledger()
        self._allocate_jobs()
        self._read_updates()
        self.pool.submitter.delete_unsubmitted_jobs()
        self._status_writer.write_if_due(self.graph)
        self._links.update_if_due(self.graph)
        note = self.pool.backend_error or self.pool.queue_reason
        self._lease.update(has_started=True, launch=self.pool.launch.number, note=note)
        halted = self.find_halted_stages()
        has_ready = any(queue.ready for name, queue in self._queues.items() if name not in halted)
        has_unwritten = bool(self._unwritten_records or self.graph.blocked)
        return has_ready or has_unwritten or any(map(self._has_required_trial, self.pool.jobs))

    def store_final_status(self) -> None:
        """Read the last records of the stopped jobs, and store the summary for `status`."""
        with contextlib.suppress(OSError):
            self._history.refresh()
            if self._history.is_consistent:
                self._build_graph()  # Stopping the jobs has read updates that the graph lacks.
                self._status_writer.write(self.graph, is_final=True)
                self._links.update(self.graph)

    def find_halted_stages(self) -> dict[str, str]:
        """Return the last failure reason of each stage in which trials only fail."""
        progressing = {attempt.stage for attempt in self._running_since if attempt.has_progressed}
        return {
            name: self.graph.get_failure_reason(queue.failures[-1]) or ""
            for name, queue in self._queues.items()
            if queue.has_only_failures and queue.ready and name not in progressing
        }

    def _has_required_trial(self, job: Job) -> bool:
        nodes = (self.graph.nodes.get(trial_id) for trial_id, _ in job.list_assignments())
        return any(node and not node.has_ended for node in nodes)

    def _read_updates(self, *, journals: bool = False) -> None:
        updates, _ = self._history.refresh(journals=journals)
        recovery.check_file_sizes(self._history)
        has_new_keys = (
            journals and read_cancelled_keys(self._history.run) != self.graph.cancelled_keys
        )
        if has_new_keys or self._graph_revision != self._history.revision:
            self._build_graph()
        for attempt in updates.ended:
            if attempt.outcome == "disk" and time.monotonic() > self._paused_until:
                if attempt.has_progressed:
                    self._pause_seconds = 2.0
                self._log(f"{attempt.error}; trying again in {self._pause_seconds:.0f} s")
                self._paused_until = time.monotonic() + self._pause_seconds
                self._pause_seconds = min(900.0, 3 * self._pause_seconds)
        self._apply_updates(updates)

    def _apply_updates(self, updates: JobUpdates) -> None:
        self.pool.observe_updates(updates)
        graph, now, candidates = self.graph, time.monotonic(), self._unconfirmed_nodes
        self._running_since |= {a: now for a in updates.started if a.outcome is None}
        for attempt, step, value in updates.rungs:
            self._ask_scheduler(attempt, step, value)
        for attempt in updates.ended:
            self._running_since.pop(attempt, None)
            if attempt.outcome == "done":
                self._accept_result(attempt)
            elif attempt.damaged_input:
                self._unwritten_records += recovery.reset_input(self._history, attempt, self._log)
        for trial_id in dict.fromkeys([*updates.reassigned, *(a.trial_id for a in updates.ended)]):
            if node := graph.nodes.get(trial_id):
                queue, had_ended = self._queues[node.sweep.stage.name], node.has_ended
                graph.update_node(node)
                if node.has_ended and not had_ended and (reason := graph.get_failure_reason(node)):
                    queue.failures.append(node)
                    self._log(f"{node.sweep.format_label()} [{node.id}] failed: {reason}")
                if node.has_ended or node.history.job:
                    queue.discard(trial_id)
                elif trial_id not in queue.ready:
                    candidates.append(node)
        for node in candidates + graph.pop_new_nodes():
            if not node.has_ended and not node.history.job and self.part.includes(node):
                self._enqueue_trial(node)
        candidates.clear()

    def _enqueue_trial(self, node: TrialNode) -> None:
        queue = self._queues[node.sweep.stage.name]
        if self.budget.admits(node):
            queue.add(node, self._chooser.choose_resources(node))
        else:
            queue.discard(node.id)

    def _accept_result(self, attempt: Attempt) -> None:
        """Record `attempt` as its trial's result, unless another attempt is."""
        trial, name = self._history.trials[attempt.trial_id], attempt.name
        if trial.result is not attempt:
            return
        if trial.accepted_attempt != name:
            trial.accepted_attempt, trial_id = name, attempt.trial_id
            self._unwritten_records.append({"e": "accept", "trial": trial_id, "attempt": name})
            self._new_results.append(attempt)
        if queue := self._queues.get(attempt.stage):
            queue.record_duration(trial.busy_seconds)
            queue.success_count += self.pool.is_compatible(attempt.job)
        self._pause_seconds = 2.0

    def _ask_scheduler(self, attempt: Attempt, step: float, value: float) -> None:
        from sweep.controller.adaptive_search import SweepScheduler

        node = self.graph.nodes.get(attempt.trial_id)
        if node and attempt.name not in node.history.discarded_attempts:
            if (sweep := node.sweep) not in self._schedulers:
                self._schedulers[sweep] = SweepScheduler(sweep, self._history, self._snapshot)
            decision = self._schedulers[sweep].decide(node.id, step, value, self._unwritten_records)
            self._unsent_decisions[attempt] = decision

    def _ask_searcher(self, sweep: SeededSweep) -> list[LedgerRecord]:
        from sweep.controller.adaptive_search import SweepSearcher

        if sweep not in self._searchers:
            self._searchers[sweep] = SweepSearcher(sweep, self._snapshot)
        return list(self._searchers[sweep].propose_points())

    def _send_stop_decisions(self) -> None:
        for attempt, decision in self._unsent_decisions.items():
            if attempt.outcome is None:
                attempt.job.send(decision)
        self._unsent_decisions.clear()

    def _write_ledger(self) -> bool:
        """Write decisions before anything acts on them. Return whether a sweep was unblocked."""
        records = list(self._unwritten_records)
        for sweep, cleaned in self.graph.blocked.items():
            records += (
                [cleaned.history.build_reset_record()] if cleaned else self._ask_searcher(sweep)
            )
        if records:
            self._history.ledger.append(records)
        for attempt in self._new_results:
            self._delete_intermediate_files(attempt)
        self._unwritten_records, self._new_results = [], []
        graph, sweeps = self.graph, self.graph.pop_blocked()
        if sweeps:
            self._read_updates()
        if sweeps and self.graph is graph:
            graph.advance(*sweeps)
        return bool(sweeps)

    def _delete_intermediate_files(self, result: Attempt) -> None:
        """Delete a finished trial's checkpoints, and the directories of its other attempts."""
        if result.has_progressed or len(self._history.trials[result.trial_id].attempts) > 1:
            directory = self._history.run.get_trial_directory(result.trial_id)
            with contextlib.suppress(OSError):  # A remaining file only takes space.
                for name in set(list_directory(directory)) - {result.directory_name}:
                    if (directory / name).is_dir():
                        shutil.rmtree(directory / name, ignore_errors=True)
                    else:
                        (directory / name).unlink(missing_ok=True)

    def _list_demands(self) -> list[allocation.Demand]:
        """Return each stage's demand. A long-running trial's age is a bound on the duration."""
        now, halted, demands = time.monotonic(), self.find_halted_stages(), []
        oldest: dict[str, float] = {}
        for attempt, start_time in self._running_since.items():
            if now - start_time > max(_WARMUP_SECONDS, self.pool.backend.timing.prefetch):
                oldest.setdefault(attempt.stage, now - start_time)
        for name, queue in self._queues.items():
            if name not in halted and now >= self._paused_until:
                seconds = queue.estimate_seconds(oldest.get(name, 0.0))
                age, counts = now - (queue.first_pop_time or now), queue.counts.items()
                demands += [allocation.Demand(name, r, count, seconds, age) for r, count in counts]
        return demands

    def _allocate_jobs(self) -> None:
        pool, backend, jobs = self.pool, self.pool.backend, self._history.open_jobs
        self._lease.check_current()
        stop_obsolete_jobs(pool, self.graph)
        if self.budget.enforce():
            for node in [node for queue in self._queues.values() for node in queue.ready.values()]:
                self._enqueue_trial(node)
        limits = backend.get_capacity(), backend.get_cost, pool.get_submit_limit(), backend.timing
        actions = allocation.allocate_jobs(self._list_demands(), pool.get_loads(), *limits)
        cancelled = [jobs[a.job] for a in actions if isinstance(a, allocation.CancelPendingJob)]
        pool.monitor.cancel_pending(cancelled)
        for action in actions:
            match action:
                case allocation.StopIdleJob(label):
                    pool.stop_job(jobs[label])
                case allocation.AssignTrials(label, stage, count):
                    jobs[label].send(
                        *self._pop_commands(stage, jobs[label].config.resources, count)
                    )
                case allocation.SubmitJobs(stage, resources, counts):
                    pool.submit(
                        resources, [self._pop_commands(stage, resources, n) for n in counts]
                    )

    def _pop_commands(self, stage: str, resources: Resources, count: int) -> list[RunCommand]:
        nodes = self._queues[stage].pop(resources, count)
        self._unconfirmed_nodes += nodes
        commands = [_build_run_command(node, self._queues[stage].max_seconds) for node in nodes]
        recovery.discard_outdated_files(self._history, commands)
        return commands


def _build_run_command(node: TrialNode, max_seconds: float | None) -> RunCommand:
    inputs: dict[str, InputReference] = {
        name: {
            "id": source.id,
            "attempt": result.name,
            "directory": result.directory_name,
            "files": result.has_files,
            "params": source.point.command_params,
            "metrics": parent.get_metrics(source),
            "seed": parent.reported_seed,
        }
        for name, parent in node.sweep.get_ancestors().items()
        if (source := parent.selected) and (result := source.history.result)
    }
    command: RunCommand = {
        "e": "run",
        "trial": node.id,
        "stage": node.sweep.stage.name,
        "seed": node.sweep.seed,
        "params": node.point.command_params,
        "files": node.point.files,
        "inputs": inputs,
        "longest": max_seconds,
    }
    if sequence := node.history.sequence + 1:
        command["sequence"] = sequence
    if node.point.model_input is not None:
        command["model_input"] = node.point.model_input
    return command
