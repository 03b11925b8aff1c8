"""What the training loop prints."""

from types import SimpleNamespace

from fsaug.training import loop


def test_loop_prints_at_intervals_and_at_the_end(monkeypatch, capsys):
    steps = []
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: 10 * len(steps)))
    learner = SimpleNamespace(step=steps.append, weights=dict)
    monitor = SimpleNamespace(
        restored=None,
        should_stop=False,
        improved=True,
        report=lambda step, **scores: None,
        checkpoint=lambda state: None,
    )
    loop.train(learner, lambda: {"loss": 1 / len(steps)}, monitor, steps=8, evaluate_every=4)
    assert capsys.readouterr().out.splitlines() == [
        "step 3/8, 0.1 steps/s",
        "step 6/8, 0.1 steps/s, loss 0.25",
        "step 8/8, 0.1 steps/s, loss 0.125",
    ]
