"""Write docs/api.md from the docstrings of the public API: python -m docs.write_api_reference"""

import inspect
import pkgutil
import re
from annotationlib import Format
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import sweep

PAGE = Path(__file__).with_name("api.md")
PUBLIC_NAMES = {
    "sweep": sweep.__all__,
    "fsaug.studies": ["load_study"],
    "fsaug.data": ["prepare", "load", "split_classes", "supports", "ImageSet", "ClassSplit"],
    "fsaug.samples": ["read_samples", "write_samples"],
    "fsaug.more_samples": ["sample", "SampleResult"],
    "fsaug.dataset": ["SampleDataset"],
    "fsaug.predict": ["Predictor"],
    "fsaug.metrics.extractors": ["load", "fetch", "from_module", "Extractor"],
    "fsaug.metrics.frechet": ["Reference"],
    "fsaug.metrics.precision_recall": ["precision_recall"],
    "fsaug.models.storage": ["load_gan", "load_flow", "load_classifier"],
    "fsaug.training.loop": ["train", "Learner"],
}
"""The names that programs can rely on, by module."""
INTRODUCTION = """# API reference

Names that are not on this page are internal, apart from the stages and `ADAPTED` in
[the method](method.md). `python -m docs.write_api_reference` writes the page from the docstrings.
"""
_SECTION_HEADER = re.compile(r"^(Args|Attributes|Returns|Raises|Yields):\n", re.MULTILINE)


def iterate_public_objects(module: str) -> Iterator[tuple[str, Any]]:
    """Yield each public name of `module` with its object, and then a class's public members."""
    for name in PUBLIC_NAMES[module]:
        value = pkgutil.resolve_name(f"{module}:{name}")
        yield name, value
        for member_name, member in vars(value).items() if inspect.isclass(value) else ():
            member = getattr(member, "__func__", member)
            is_code = inspect.isfunction(member) or isinstance(member, property | cached_property)
            if is_code and not member_name.startswith("_"):
                yield f"{name}.{member_name}", member


def get_parameters(function: Any) -> list[inspect.Parameter]:
    """Return the parameters of `function`, without annotations, `self` or `cls`."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = (p for p in signature.parameters.values() if p.name not in ("self", "cls"))
    return [parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters]


def format_docstring(docstring: str) -> str:
    """Convert a Google-style `docstring` to Markdown, with one list item for each entry."""
    summary, *sections = _SECTION_HEADER.split(docstring)
    items = []
    for header, body in zip(sections[::2], sections[1::2], strict=True):
        is_single = header in ("Returns", "Yields")
        for entry in [body] if is_single else re.split(r"\n {4}(?=\S+: )", body):
            text = " ".join(entry.split())
            name, _, description = text.partition(": ")
            prefix = {"Raises": "Raises ", "Attributes": "Attribute "}.get(header, "")
            items.append(f"{header}: {text}" if is_single else f"{prefix}`{name}`: {description}")
    return "\n\n".join([summary.strip(), "\n".join(f"- {item}" for item in items)]).strip()


def render_page() -> str:
    """Return the text of the page."""
    blocks = [INTRODUCTION.strip()]
    for module in PUBLIC_NAMES:
        blocks.append(f"## `{module}`")
        for name, value in iterate_public_objects(module):
            signature = (
                inspect.Signature(get_parameters(value)) if inspect.isfunction(value) else ""
            )
            blocks.append(f"{'####' if '.' in name else '###'} `{name}{signature}`")
            blocks.append(format_docstring(inspect.cleandoc(value.__doc__)))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page())
