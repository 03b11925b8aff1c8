"""Decide from a stage function's source that it returns nothing, which format 1 did not record."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any


def _has_return_value(node: ast.AST) -> bool:
    if isinstance(node, ast.Return):
        return node.value is not None and getattr(node.value, "value", True) is not None
    children = ast.iter_child_nodes(node)
    return any(_has_return_value(c) for c in children if not isinstance(c, ast.FunctionDef))


def returns_nothing(function: Callable[..., Any]) -> bool:
    """Return whether `function` certainly returns None: it has no decorator or return value."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except OSError, SyntaxError, TypeError:
        return False
    is_plain = isinstance(definition, ast.FunctionDef) and not definition.decorator_list
    return is_plain and not hasattr(function, "__wrapped__") and not _has_return_value(definition)
