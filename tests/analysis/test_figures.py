import dataclasses

import numpy as np
import pytest
from PIL import Image

from analysis.aggregate.study_index import StudyIndex
from analysis.figures.chart_data import FigureSkippedError, build_chart
from analysis.figures.contact_sheets import MAX_EMBEDDED_BYTES
from analysis.figures.plotting import compute_quartiles
from analysis.records import Stage, Trial
from analysis.settings import FigureSettings, ReportSettings
from tests.analysis.studies import make_score_study, make_study


def make_chart(study, **figure):
    return build_chart(StudyIndex(study), FigureSettings(**figure))


def get_final_values(panel):
    return {key: [rows[-1, 1] for rows in traces] for key, traces in panel.traces.items()}


def test_figures_are_saved_as_png_and_pdf_with_embedded_fonts(pipeline_report):
    for name in [*pipeline_report.study.report.figures, "paired.differences"]:
        with Image.open(pipeline_report.directory / "figures" / f"{name}.png") as image:
            assert np.asarray(image.convert("L")).std() > 5
        pdf = (pipeline_report.directory / "figures" / f"{name}.pdf").read_bytes()
        assert b"/FontFile2" in pdf
        assert f"(figures/{name}.png)" in pipeline_report.read_text("report.md")


def test_box_chart_has_matching_trials_in_numeric_order(pipeline_report):
    where = {"method": "gan", "k": [10]}
    figure = {"stage": "head", "metrics": ["valid_accuracy"], "x": "n_s", "where": where}
    chart = make_chart(pipeline_report.study, **figure, trials="all")
    assert chart.positions == ["2", "5", "10", "20", "50"]
    assert get_final_values(chart.panels[0])["20", ""] == [
        t.metrics["valid_accuracy"]
        for t in pipeline_report.study.trials
        if t.point.get("n_s") == 20 and t.conditions == {"k": 10, "method": "gan"}
    ]
    assert (
        sum(
            map(
                len,
                get_final_values(make_chart(pipeline_report.study, **figure).panels[0]).values(),
            )
        )
        == 3
    )


def test_x_axis_accepts_ancestor_parameter(pipeline_report):
    chart = make_chart(
        pipeline_report.study, stage="test", metrics=["test_accuracy"], x="gfm", hue="method"
    )
    assert set(chart.positions) == {"embed", "linear", "not set"}
    hues_without_gfm = {hue for position, hue in chart.panels[0].traces if position == "not set"}
    assert hues_without_gfm == {"baseline", "augment"}


@pytest.mark.parametrize(
    ("extractors", "relative", "values", "expected_note"),
    [
        ("ab", ["fid"], [0.5, 0.5], "divided by the median"),
        ("ab", [], [1, 100], "not the same for all trials"),
        ("aa", ["fid"], [1, 100], None),
    ],
)
def test_chart_with_mixed_instruments_is_normalised_or_annotated(
    extractors, relative, values, expected_note
):
    trials = [
        Trial(id=f"{seed}{k}", stage="fit", seed=seed, conditions={"k": k}, metrics=metrics)
        for seed, scale in enumerate([1, 100])
        for k in (1, 3)
        for metrics in [{"fid": scale * k, "extractor": extractors[seed]}]
    ]
    settings = {"measured_by": {"fid": "extractor"}, "relative": relative}
    study = make_study(trials, [Stage(name="fit", conditions=["k"])], settings)
    chart = make_chart(study, stage="fit", metrics=["fid"], x="k")
    assert get_final_values(chart.panels[0])["1", ""] == values
    assert expected_note in chart.caption if expected_note else "extractor" not in chart.caption


def test_quartiles_omit_steps_that_under_half_of_curves_reach():
    curves = [np.array([[step, 1.0 + i] for step in range(n)]) for i, n in enumerate([3, 4, 9])]
    steps, (_, median, _) = compute_quartiles(curves)
    assert steps.tolist() == [0, 1, 2, 3]
    assert median.tolist() == [2, 2, 2, 2.5]


def test_chart_above_hue_limit_is_skipped():
    study = make_score_study({f"m{i}": [1.0] for i in range(11)})
    with pytest.raises(FigureSkippedError, match="method has more than 10 values"):
        make_chart(study, stage="fit", metrics=["score"], hue="method")


def test_obsolete_figures_are_deleted_and_user_files_kept(create_report):
    study = make_score_study({"a": [1.0, 2.0], "b": [2.0, 4.0]}, {"default_figures": True})
    curves = {"loss": [1, 0.9, 2, 0.5, 3, 0.3]}
    trials = [dataclasses.replace(trial, curves=curves) for trial in study.trials]
    figures = create_report(dataclasses.replace(study, trials=trials)).directory / "figures"
    assert {path.stem for path in figures.iterdir()} == {"results", "curves"}

    Image.new("L", (4, 4)).save(figures / "user.png")
    settings = ReportSettings(figures={"results": {"stage": "fit", "metrics": ["fid"]}})
    files = create_report(dataclasses.replace(study, report=settings))
    assert [path.name for path in figures.iterdir()] == ["user.png"]
    assert "no matching trial of stage fit has returned fid" in files.read_text("report.md")


def test_log_scale_requires_positive_values(create_report):
    figure = {"stage": "fit", "metrics": ["score"], "x": "method", "log": True}
    study = make_score_study({"a": [1e-3, 2.0], "b": [20.0, 400.0]}, {"figures": {"f": figure}})
    assert (create_report(study).directory / "figures" / "f.pdf").is_file()
    assert make_chart(study, **figure).is_log_scale
    assert not make_chart(make_score_study({"a": [0.0, 2.0]}), **figure).is_log_scale


def make_sheet_study(directory, seed_count):
    trials = [
        Trial(id=f"t{s}", stage="fit", seed=s, dir=directory / f"t{s}") for s in range(seed_count)
    ]
    for trial in trials:
        trial.dir.mkdir()
    settings = {"sheets": {"samples": {"stage": "fit", "file": "sheet.png"}}}
    return make_study(trials, [Stage(name="fit")], settings)


def test_sheets_embed_only_images_inside_trial_directory(create_report, tmp_path):
    study = make_sheet_study(tmp_path, 4)
    Image.new("L", (4, 4)).save(tmp_path / "t0" / "sheet.png")
    Image.new("L", (8, 8)).save(tmp_path / "private.png")
    (tmp_path / "t1" / "sheet.png").symlink_to(tmp_path / "private.png")
    (tmp_path / "t2" / "sheet.png").write_text("<svg onload='x()'/>")
    files = create_report(study)
    assert files.read_text("report.html").count("<img") == 1
    markdown = files.read_text("report.md")
    assert "(../t0/sheet.png)" in markdown
    for reason in ["outside the trial's directory", "neither PNG nor JPEG", "does not exist"]:
        assert reason in markdown


def test_sheets_above_size_limit_are_omitted_and_counted(create_report, tmp_path):
    study = make_sheet_study(tmp_path, 3)
    side = int((0.4 * MAX_EMBEDDED_BYTES) ** 0.5)
    noise = np.random.default_rng(0).integers(0, 256, (side, side), np.uint8)
    for trial in study.trials:
        Image.fromarray(noise).save(trial.dir / "sheet.png", compress_level=0)
    page = create_report(study).read_text("report.html")
    assert page.count("<img") == 2
    assert "sheet.png of 1 trial is omitted" in page
