"""`resources.shared_process` on SLURM."""

import pytest

import sweep
from tests.harness.test_shared_process import compute_expected_value, write_shared_study
from tests.harness.workspace import wait_until


@pytest.mark.chaos
@pytest.mark.parametrize("settings", [{}, {"SlurmctldParameters": "preempt_send_user_signal"}])
def test_preempted_process_resumes_every_trial_without_repeating_a_step(cluster, settings):
    workspace = cluster(**settings)
    write_shared_study(workspace, [0, 1, 2], steps=60, retries=0)
    run = workspace.start()
    wait_until(lambda: workspace.read_steps()[30:], 300)
    workspace.cluster.preempt()
    workspace.finish(run)
    trials = sweep.Results(workspace.out).trials
    assert list(trials.value) == [compute_expected_value(x, 60) for x in range(3)]
    assert list(trials.attempts) == [2, 2, 2]
    assert len(workspace.read_steps()) == 3 * 60
