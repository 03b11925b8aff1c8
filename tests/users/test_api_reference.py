"""docs/api.md is current, and covers every name that the other pages use."""

import inspect
import re

import pytest

from docs.write_api_reference import (
    PAGE,
    PUBLIC_NAMES,
    get_parameters,
    iterate_public_objects,
    render_page,
)


def test_page_matches_the_docstrings():
    assert PAGE.read_text() == render_page(), "run `python -m docs.write_api_reference`"


@pytest.mark.parametrize("module", PUBLIC_NAMES)
def test_docstrings_describe_every_parameter(module):
    undocumented = [
        f"{name}({parameter.name})"
        for name, value in iterate_public_objects(module)
        if inspect.isfunction(value)
        for parameter in get_parameters(value)
        if not re.search(rf"\b{parameter.name}(:|`)", value.__doc__)
    ]
    assert not undocumented


def test_names_in_the_docs_are_in_the_reference():
    text = "\n".join(page.read_text() for page in PAGE.parent.glob("*.md") if page != PAGE)
    used = {f"sweep.{name}" for name in re.findall(r"\bsweep\.(\w+)[(`]", text)}
    for module, names in re.findall(r"from (fsaug\S*|sweep) import ([\w, ]+)", text):
        used |= {f"{module}.{name.strip()}" for name in names.split(",")}
    public = {f"{module}.{name}" for module, names in PUBLIC_NAMES.items() for name in names}
    assert used and not used - public - set(PUBLIC_NAMES)
