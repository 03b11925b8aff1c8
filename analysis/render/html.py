"""Rendering of report.html: one file that embeds its styles, script, images and trial data."""

import base64
import hashlib
from pathlib import Path

import jinja2

from analysis.aggregate.main_results import MainResults
from analysis.document import Document
from analysis.render import page_data
from analysis.render.csv import render_main_table

_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
_SCRIPT_NAMES = ("layout.js", "trials.js", "trial_details.js")


def render_html(document: Document, results: MainResults) -> str:
    """Return the content of report.html: `document`, and the table and details of all trials."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["base64"] = _encode_base64
    environment.filters["type_name"] = lambda block: type(block).__name__
    script = "\n".join((_TEMPLATE_DIRECTORY / n).read_text(encoding="utf-8") for n in _SCRIPT_NAMES)
    data = {
        "stages": page_data.build_stage_tables(results.index),
        "chunkSize": page_data.CHUNK_SIZE,
        "chunks": list(map(_encode_base64, page_data.iter_detail_chunks(results.index))),
        "spreadsheet": render_main_table(results, "\t"),
    }
    return environment.get_template("report.html").render(
        document=document,
        style=(_TEMPLATE_DIRECTORY / "report.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=_encode_base64(hashlib.sha256(script.encode()).digest()),
        data=data,
    )


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
