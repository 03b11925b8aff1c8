"""The entry point of the package: builds a study's report and writes its files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from analysis.aggregate.choices import iter_seed_warnings
from analysis.aggregate.conclusion import format_conclusion
from analysis.aggregate.main_results import MainResults
from analysis.aggregate.study_index import StudyIndex
from analysis.aggregate.tuning_warnings import iter_tuning_warnings
from analysis.document import Block, Document, EmbeddedImage, Section, Table
from analysis.figures.builder import build_difference_figures, build_figures
from analysis.figures.contact_sheets import build_galleries
from analysis.output_files import replace_files
from analysis.records import Study
from analysis.render import csv, html, latex, markdown, terminal
from analysis.tables import comparison_tables, result_tables, run_tables, tuning_tables
from analysis.tables.components import add_footnotes


def write_report(study: Study, report_directory: Path) -> str:
    """Write the report of a running or finished study.

    Each file is replaced atomically, and an earlier report's figures and tables that this one
    does not have are deleted.

    Args:
        study: The records of the study, with its report settings.
        report_directory: The report directory. It is created if it does not exist.

    Returns:
        The main tables, the conclusion and the warnings, as plain text for a terminal.

    Raises:
        OSError: If a file cannot be written.
    """
    results = MainResults(StudyIndex(study))
    sections = _build_sections(results, report_directory)
    status = run_tables.format_status_line(results)
    warnings = [
        *run_tables.iter_warnings(results),
        *iter_seed_warnings(results.index, results.stage),
        *iter_tuning_warnings(results),
    ]
    document = Document(study.name, status, format_conclusion(results), warnings, sections)
    texts = {
        "trials.csv": csv.render_trials_csv(results.index),
        "summary.csv": csv.render_summary_csv(results),
        "results.csv": csv.render_main_table(results, ","),
        **latex.render_latex(document),
        "report.md": markdown.render_markdown(document),
        "report.html": html.render_html(document, results),
    }
    files = {}
    for block in (block for section in sections for block in section.blocks):
        if isinstance(block, EmbeddedImage) and block.pdf is not None:
            files[block.path] = block.content
            files[block.path.removesuffix(".png") + ".pdf"] = block.pdf
    files |= {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    replace_files(report_directory, files)
    return terminal.render_terminal_text(document)


def summarise_study(study: Study) -> list[list[Any]]:
    """Return the header and rows of summary.csv with their original types, and write nothing."""
    return csv.list_summary_rows(MainResults(StudyIndex(study)))


def _build_sections(results: MainResults, report_directory: Path) -> list[Section]:
    """Return the report's sections in order. Tables get footnotes, and empty ones are dropped."""
    index, study = results.index, results.index.study

    def build_section(name: str, title: str, blocks: Iterable[Block]) -> Section:
        blocks = [add_footnotes(index, b) if isinstance(b, Table) else b for b in blocks]
        blocks = [block for block in blocks if not isinstance(block, Table) or block.rows]
        return Section(name, title, blocks)

    main_tables = result_tables.build_main_tables(results)
    main_tables += result_tables.build_gathered_tables(results)
    choices = [tuning_tables.build_choice_table(index, stage) for stage in study.stages]
    tables = comparison_tables.build_difference_tables(results)
    differences: list[Block] = [*tables[:1], *build_difference_figures(results), *tables[1:]]
    problems = [run_tables.build_error_table(study), run_tables.build_gap_table(index)]
    variance = comparison_tables.build_variance_table(results)
    selections = [tuning_tables.build_selection_table(index, stage) for stage in study.stages]
    effects = [tuning_tables.build_effect_table(index, s, results.compare) for s in study.stages]
    stages = [result_tables.build_stage_table(results, stage) for stage in study.stages]
    return [
        build_section("results", "Results", [*main_tables, *choices]),
        build_section("differences", "Paired differences", differences),
        build_section("published", "Published", result_tables.build_published_tables(results)),
        build_section("problems", "Gaps and failures", problems),
        build_section("figures", "Figures", build_figures(results)),
        build_section("samples", "Samples", build_galleries(index, report_directory)),
        build_section("seeds", "Seeds", [*result_tables.build_seed_tables(results), variance]),
        build_section("tuning", "Hyperparameters", [*selections, *effects]),
        build_section("stages", "All metrics", stages),
        build_section("trials", "Trials", []),  # `render_html` fills it from the trial records
        build_section("cost", "Cost", [run_tables.build_cost_table(index)]),
        build_section("provenance", "Provenance", run_tables.build_provenance_blocks(study)),
    ]
