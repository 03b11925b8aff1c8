import pytest
from pydantic import ValidationError

from analysis.settings import ReportSettings, check_report

STAGES = {"fit": {"k": [5, 10]}, "score": {"k": [5, 10], "method": ["a", "b"]}}
PARAMETERS = {"fit": ["adam.lr"], "score": ["adam.lr"]}
FIGURE = {"stage": "fit", "metrics": ["loss"]}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"baseline": 5},
        {"stage": "score", "compare": "method", "baseline": "b"},
        {"figures": {"f": FIGURE | {"x": "adam.lr", "hue": "metric", "panel": "seed"}}},
        # A preset's figures and published rows must stay valid after an override of `across`.
        {"figures": {"f": FIGURE | {"where": {"k": 25}}}},
        {"published": {"source": "s", "rows": [{"at": {"k": 25}, "values": {"x": [1, 2]}}]}},
    ],
)
def test_check_report_accepts_valid_settings(settings):
    assert check_report(ReportSettings(**settings), STAGES, PARAMETERS) is None


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"stage": "scor"}, "report.stage: there is no stage 'scor'; use one of fit, score"),
        ({"stage": "fit", "compare": "method"}, "report.compare: .* use one of k"),
        ({"compare": "method", "baseline": 5}, "report.baseline: .* use one of a, b"),
        ({"baseline": "a", "contrasts": [["b", "c"]]}, "report.contrasts.0: .* 'c'; use one of b"),
        ({"baseline": "a", "contrasts": [["a", "b"]]}, "non-baseline value 'a'"),
        ({"baseline": "a", "contrasts": [["b", "b"]]}, "two different values"),
        ({"contrasts": [["b", "a"]]}, "set report.baseline"),
        ({"figures": {"f": FIGURE | {"stage": "x"}}}, "set report.figures.f to null"),
        ({"figures": {"f": FIGURE | {"x": "lr"}}}, "report.figures.f.x: .*adam.lr"),
        ({"figures": {"f": FIGURE | {"hue": "method"}}}, "report.figures.f.hue"),
        ({"sheets": {"s": {"stage": "fit", "file": "a", "where": {"K": 5}}}}, "sheets.s.where"),
        (
            {"published": {"source": "s", "rows": [{"at": {"K": 5}, "values": {}}]}},
            "report.published.rows.0.at",
        ),
    ],
)
def test_check_report_rejects_unknown_name_and_lists_choices(settings, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        check_report(ReportSettings(**settings), STAGES, PARAMETERS)


@pytest.mark.parametrize(
    "settings",
    [
        {"ddof": 2},
        {"confidence": 95},
        {"basline": "a"},
        {"figures": {"../f": FIGURE}},
        {"sheets": {"s": {"stage": "fit", "file": "../other/sheet.png"}}},
        {"sheets": {"s": {"stage": "fit", "file": "/sheet.png"}}},
    ],
)
def test_malformed_settings_raise_validation_error(settings):
    with pytest.raises(ValidationError):
        ReportSettings(**settings)
