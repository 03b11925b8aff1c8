"""Reduce a module to the part that a trial executed, so that two versions can be compared."""

import ast
import functools
import warnings
from collections.abc import Collection
from typing import NamedTuple

from sweep.store.manifest import hash_bytes

_DYNAMIC_LOOKUPS = {"globals", "locals", "vars", "dir", "eval", "exec", "getmembers", "__dict__"}
ANY_NAME = "*"
"""Among a module's references if it looks names up at run time."""


class ExecutedCode(NamedTuple):
    """A module without comments, docstrings and the bodies of functions that were not called."""

    statements: list[tuple[str, str | None]]
    """The hash of each statement, and its function's name if only a lookup would observe it."""
    references: set[str]
    """The names, attributes and strings in those statements."""
    imports: set[str]
    """Each part of the module names that they import."""

    def compute_hash(self, references: Collection[str]) -> str:
        """Return a hash that omits the uncalled functions which are not among `references`."""
        hashes = (
            statement_hash
            for statement_hash, name in self.statements
            if name is None or name in references or ANY_NAME in references
        )
        return hash_bytes(" ".join(hashes).encode())


class _Pruner(ast.NodeTransformer):
    """Removes docstrings and, unless `called` is None, the code that did not run."""

    def __init__(self, called: frozenset[str] | None) -> None:
        self._called, self._prefix = called, ""
        self.uncalled: set[ast.AST] = set()

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        is_imported = self._called is not None and "__main__" not in self._called
        is_guard = ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__")
        return node.orelse if is_imported and is_guard else node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        prefix, self._prefix = self._prefix, f"{self._prefix}{node.name}."
        self.generic_visit(node)
        self._prefix = prefix
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        # A call of a generator or a coroutine does not start it.
        is_lazy = isinstance(node, ast.AsyncFunctionDef) or any(
            isinstance(child, ast.Yield | ast.YieldFrom) for child in ast.walk(node)
        )
        if self._called is None or is_lazy or self._prefix + node.name in self._called:
            return _Pruner(None).generic_visit(node)
        node.body = []
        self.uncalled.add(node)
        return node

    visit_AsyncFunctionDef = visit_FunctionDef


def _has_no_effect(node: ast.FunctionDef) -> bool:
    """Return whether the definition `node` only binds a name that Python does not look up."""
    defaults = filter(None, [*node.args.defaults, *node.args.kw_defaults])
    has_call = any(isinstance(child, ast.Call) for value in defaults for child in ast.walk(value))
    return not (node.decorator_list or has_call or node.name.startswith("__"))


def _collect_names(tree: ast.AST, code: ExecutedCode) -> None:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name):
                code.references.add(ANY_NAME if name in _DYNAMIC_LOOKUPS else name)
            case ast.Constant(value=str(text)):
                code.references.update(text.replace(":", ".").split("."))
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)) if name != "*":
                code.references.update(name.split("."))
                code.imports.update(name.split("."))
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, key, *_]):
                if not isinstance(key, ast.Constant):
                    code.references.add(ANY_NAME)


@functools.lru_cache(maxsize=4096)
def reduce_module(source: bytes, called: frozenset[str] | None) -> ExecutedCode:
    """Return what ran of `source`, given the qualified names that were `called`; all if None."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = (pruner := _Pruner(called)).visit(ast.parse(source))
    except SyntaxError, ValueError, RecursionError:
        return ExecutedCode([(hash_bytes(source), None)], set(), set())
    code = ExecutedCode([], set(), set())
    for node in tree.body:
        is_optional = node in pruner.uncalled and _has_no_effect(node)
        code.statements.append(
            (hash_bytes(ast.dump(node).encode()), node.name if is_optional else None)
        )
        if not is_optional:
            _collect_names(node, code)
    return code
