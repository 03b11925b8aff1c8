"""Which trials a FILTER selects, and which filters are refused."""

import pytest

import sweep
from sweep.results.trial_filter import TrialFilter, select_entries, select_nodes
from sweep.state.trial_graph import load_graph
from tests.harness.synthetic_study import create_run


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return load_graph(create_run(tmp_path_factory.mktemp("filter")))


@pytest.mark.parametrize(
    ("filters", "expected_count"),
    [
        ([], 16),
        (["score"], 4),
        (["score", "train"], 16),
        (["score", "status=waiting"], 1),
        (["status=failed"], 1),
        (["status=failed,running"], 2),
        (["status=stopped"], 0),
        (["status!=done"], 4),
        (["lr=0.1"], 4),
        (["lr=1e-1", "lr=1.0"], 8),
        (["lr=0.01235"], 4),
        (["lr=0.012"], 0),
        (["lr!=1"], 8),
        (["metric.lr=0"], 9),
        (["train,seed=0,method=adam"], 3),
        (["train seed == 0  lr < 1"], 4),
        (["val>0.9"], 4),
        (["val>=0.9"], 7),
        (["val>0.2", "val<0.3", "status=running"], 1),
        (["selected=true"], 6),
        (["seconds>30", "attempts=1"], 10),
        (["score", "train.lr=0.0123456"], 3),
        (["model.layers=[1, 2]", "model.bias=True"], 12),
        (["model.layers=[1,2],seed=1"], 6),
        (["note=a cat, a dog"], 12),
        (["note='a cat, a dog' seed=1"], 6),
    ],
)
def test_filter_selects_expected_trials(graph, filters, expected_count):
    assert len(select_entries(graph, filters)) == expected_count


def test_id_prefixes_are_alternatives(graph):
    first, second, *_ = graph.nodes.values()
    assert select_nodes(graph, [second.id[:8], first.id]) == [first, second]


def test_filter_knows_whether_results_affect_it(graph):
    assert not TrialFilter(["train", "seed=0", "lr<1"], graph).depends_on_results
    assert TrialFilter(["val>0"], graph).depends_on_results


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("trian", "did you mean train"),
        ("failed", "did you mean status=failed"),
        ("val", "'val>0.9'"),
        ("vall>0.9", "did you mean val"),
        ("method=adma", "did you mean adam"),
        ("status=faild", "did you mean failed"),
        ("model.bias=1", "choose from true"),
        ("val>high", "needs a number"),
        ("lr=", "cannot read"),
        ("=1", "cannot read"),
        ("", "cannot read"),
        ("x" * 3000, "2000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_filter_is_refused(graph, text, expected_message):
    with pytest.raises(sweep.StudyError, match=expected_message):
        select_entries(graph, [text])
