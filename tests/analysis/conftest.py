import csv

import pytest

from analysis.report import write_report
from benchmarks.report import make_synthetic_study
from tests.analysis.studies import make_special_text_study


class ReportFiles:
    """The report of `study`, written to `directory`, with readers for its files."""

    def __init__(self, study, directory):
        self.study, self.directory = study, directory
        self.terminal_text = write_report(study, directory)
        self.unwrapped_text = " ".join(self.terminal_text.split())

    def read_text(self, name):
        """Return the content of the file `name`."""
        return (self.directory / name).read_text(encoding="utf-8")

    def read_rows(self, name):
        """Return the rows of the CSV file `name`, as dictionaries by column."""
        with (self.directory / name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def read_table(self, title):
        """Return the rows of the table `title` in report.md, as dictionaries by column."""
        block = self.read_text("report.md").split(f"### {title}\n\n")[1].split("\n\n")[0]
        lines = [[cell.strip() for cell in line[2:-2].split(" | ")] for line in block.splitlines()]
        return [dict(zip(lines[0], line, strict=True)) for line in lines[2:]]


@pytest.fixture
def create_report(tmp_path):
    """A function that writes a study's report, to the same directory on each call."""
    return lambda study: ReportFiles(study, tmp_path / "report")


@pytest.fixture(scope="session")
def pipeline_report(tmp_path_factory):
    """The report of a synthetic study with the stages of the built-in pipeline."""
    directory = tmp_path_factory.mktemp("pipeline")
    study = make_synthetic_study(directory / "trials", seed_count=3, shots=[5, 10])
    return ReportFiles(study, directory / "report")


@pytest.fixture(scope="session")
def special_text_report(tmp_path_factory):
    """The report of a study whose names contain markup and non-ASCII characters."""
    return ReportFiles(make_special_text_study(), tmp_path_factory.mktemp("special_text"))
