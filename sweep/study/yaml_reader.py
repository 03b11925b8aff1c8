"""A YAML reader that refuses what it could misread, and records each key's source location."""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn

import yaml

from sweep.errors import StudyError
from sweep.study import scalars

MAX_BYTES = 1 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 32

type KeyPath = tuple[str, ...]
type SourceLocations = dict[str, str]
"""The source location of each dotted key, such as `study.yaml:12`."""
type ValueKind = Literal["parameter", "setting", "text", "flag", "names"]
"""How the unquoted values at a key path are read.

A `parameter` has no declared type, so an ambiguous spelling is refused. In a `setting` it is text,
which the schema converts. In `text` and a `flag`, a number is text too, and a `flag` refuses `yes`
and `no`. `names` is a setting whose mapping may be written as `{a, b}`.
"""
type Classifier = Callable[[KeyPath], ValueKind]

_TAG = "tag:yaml.org,2002:"
_SCALAR_TYPES = {f"{_TAG}str": str, f"{_TAG}int": int, f"{_TAG}float": float}
_MERGE_KEY = "<<"
_TAB_INDENT = re.compile(r" *\t[ \t]*[^\s#]")
_JOINER = re.compile(r"(?<=[^\x00-\x7f])[\u200c\u200d]")
"""An invisible character that is part of an emoji or of a word in some scripts."""
_NUMBER_WITH_COMMA = re.compile(r"[-+]?(\d+,\d+([eE][-+]?\d+)?|\d{1,3}(,\d{3})+(\.\d+)?)")
_SYNTAX_HINTS = {
    "'\\t'": "indent with spaces, not tabs",
    "alias": "put a value that starts with * in quotes",
    "escape": "put a value with a backslash in single quotes",
}


class _Composer(yaml.SafeLoader):
    """A loader that limits the nesting depth and tolerates tabs and no-break spaces."""

    depth = 0

    def peek(self, index: int = 0) -> str:
        """Return a character, with a no-break space or a non-indenting tab read as a space."""
        character: str = super().peek(index)
        if character == "\t":
            end = self.pointer + index
            line_start = self.buffer.rfind("\n", max(0, end - 200), end) + 1 or max(0, end - 200)
            return character if _TAB_INDENT.match(self.buffer, line_start, end + 200) else " "
        return " " if character == "\N{NO-BREAK SPACE}" else character

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Compose one node, at most `MAX_DEPTH` levels deep."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def fetch_flow_collection_start(self, token: Any) -> None:
        """Limit the depth in the scanner too, whose look-ahead is quadratic in the nesting."""
        if self.flow_level > MAX_DEPTH:
            raise yaml.YAMLError(f"nested more than {MAX_DEPTH} deep")
        super().fetch_flow_collection_start(token)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Leave a node without an explicit tag untagged, since `_Reader` decides its type."""
        return ""


def _is_plain(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and not node.tag


def _get_source_text(start: Any, end: Any) -> str:
    """Return the text between the marks `start` and `end`."""
    return str(start.buffer[start.pointer : end.pointer])


def _find_split_number(node: yaml.SequenceNode) -> str | None:
    """Return a number such as `1,500` whose comma separates two items of the flow list `node`.

    `[0,5]` has two items. `[0,5, 0,9]` has commas of two kinds, and `[10,000]` a leading zero.
    """
    runs: list[list[str]] = []
    end_pointer = None
    for item in node.value:
        if item.start_mark.pointer - 1 != end_pointer:
            runs.append([])
        runs[-1].append(item.value if _is_plain(item) else "")
        end_pointer = item.end_mark.pointer
    for run in runs:
        is_suspect = len(runs) > 1 or any(re.match(r"0\d", text) for text in run[1:])
        if is_suspect and _NUMBER_WITH_COMMA.fullmatch(number := ",".join(run)):
            return number
    return None


class _Reader:
    """Converts YAML nodes to Python values, and records each key's source location."""

    def __init__(self, source: str, is_file: bool, classify: Classifier) -> None:
        self.source, self.is_file, self._classify = source, is_file, classify
        self.locations: SourceLocations = {}
        self.value_count = 0

    def format_location(self, node: yaml.Node) -> str:
        """Return the source of `node`, with its line number if the source is a file."""
        return f"{self.source}:{node.start_mark.line + 1}" if self.is_file else self.source

    def _refuse_node(self, node: yaml.Node, path: KeyPath, message: str) -> NoReturn:
        key = ".".join(part for part in path if part != _MERGE_KEY)
        raise StudyError(": ".join(filter(None, [self.format_location(node), key, message])))

    def _get_kind(self, path: KeyPath) -> ValueKind:
        return self._classify(tuple(part for part in path if part != _MERGE_KEY))

    def read_node(self, node: yaml.Node, path: KeyPath) -> Any:
        """Return the value of `node`, which is at the key path `path`."""
        self.value_count += 1
        if self.value_count > MAX_VALUES or len(path) > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise StudyError(f"{self.source}: more than {limits} once its aliases are expanded")
        if node.tag:
            return self._read_tagged_scalar(node, path)
        if isinstance(node, yaml.SequenceNode):
            if node.flow_style and (number := _find_split_number(node)):
                message = f"{number} could be one number or two; remove the comma or add a space"
                self._refuse_node(node, path, message)
            return [self.read_node(item, (*path, str(i))) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._read_entries(node, path)
        assert isinstance(node, yaml.ScalarNode)
        return node.value if node.style else self._read_plain_scalar(node, path)

    def _read_tagged_scalar(self, node: yaml.Node, path: KeyPath) -> Any:
        if not isinstance(node, yaml.ScalarNode) or node.tag not in _SCALAR_TYPES:
            message = f"tags such as {node.tag} are not read; put text that starts with ! in quotes"
            self._refuse_node(node, path, message)
        try:
            return _SCALAR_TYPES[node.tag](node.value)
        except ValueError as error:
            self._refuse_node(node, path, f"{error!s:.200}")

    def _read_plain_text(self, node: yaml.ScalarNode, path: KeyPath) -> str:
        text: str = node.value.strip().replace("\N{NO-BREAK SPACE}", " ")
        for character in "" if text.isascii() else _JOINER.sub("", text):
            if unicodedata.category(character) == "Cf":
                message = f"{text!r:.80} has an invisible character; delete it, or use quotes"
                self._refuse_node(node, path, message)
        return text

    def _read_plain_scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        text, kind = self._read_plain_text(node, path), self._get_kind(path)
        if not text and (anchor := _get_source_text(node.start_mark, node.end_mark)):
            self._refuse_node(node, path, f"{anchor} is an anchor; put text in quotes")
        if kind == "text" or (kind == "flag" and not scalars.BOOLEAN_WORDS.fullmatch(text)):
            return scalars.KEYWORDS.get(text, text)
        if spelling := scalars.find_unambiguous_spelling(text):
            if kind in ("setting", "names"):
                return text
            quoted = f'"{text:.80}"' if self.is_file else f"""'"{text:.80}"' (in a shell)"""
            message = f"{text:.80} is ambiguous; write {spelling}, or {quoted} for text"
            self._refuse_node(node, path, message)
        value = scalars.parse_scalar(text)
        end: Any = node.end_mark
        if kind == "parameter" and (not text or isinstance(value, str)):
            rest_of_line = end.buffer[end.pointer : end.pointer + 80]
            if comment := re.match(r" #\d\w*" if text else r" +#\S+", rest_of_line):
                message = f"{comment[0].strip()} is a comment; put the value in quotes to keep it"
                self._refuse_node(node, path, f"{message}, or add a space after the #")
        return value

    def _read_key(self, key: yaml.Node, item: yaml.Node, path: KeyPath) -> str:
        if not isinstance(key, yaml.ScalarNode):
            self._refuse_node(key, path, "a key must be plain text; put text with braces in quotes")
        if not _is_plain(key):
            return str(key.value).strip()
        name = scalars.read_key(self._read_plain_text(key, path))
        if _is_plain(item) and not item.value:
            if ":" in name:
                corrected = name.replace(":", ": ", 1)
                self._refuse_node(key, (), f"put a space after the colon: {corrected}")
            has_colon = ":" in _get_source_text(key.end_mark, item.end_mark)
            if not has_colon and self._get_kind(path) != "names":
                message = (
                    f"{name} has no `: value`; inside braces a comma ends a value, so write "
                    "a number without one, a list in [brackets], and other text in quotes"
                )
                self._refuse_node(key, path, message)
        return name

    def _read_entries(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, item in node.value:
            location = self.format_location(key)
            if _is_plain(key) and key.value == _MERGE_KEY:
                for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    if not isinstance(source, yaml.MappingNode) or source is node:
                        raise StudyError(f"{location}: << takes other mappings")
                    merged = self.read_node(source, (*path, _MERGE_KEY)) | merged
                continue
            name = self._read_key(key, item, path)
            dotted = ".".join((*path, name))
            if name in entries or (dotted in self.locations and _MERGE_KEY not in path):
                first = self.locations[dotted]
                raise StudyError(f"{location}: {dotted} is set twice (first at {first})")
            self.locations[dotted] = location
            entries[name] = self.read_node(item, (*path, name))
        return merged | entries


def _compose_document(text: str | bytes, source: str, is_file: bool) -> yaml.Node | None:
    try:
        root: yaml.Node | None = yaml.compose(text, _Composer)
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, f"{error.problem}"
        line = f":{mark.line + 1}" if mark and is_file else ""
        hints = [
            hint for word, hint in _SYNTAX_HINTS.items() if word in f"{error.context}{problem}"
        ]
        raise StudyError(
            "; ".join([f"{source}{line}: not valid YAML: {problem}", *hints])
        ) from None
    except yaml.reader.ReaderError as error:
        message = f"{error.reason} at position {error.position}; save it as UTF-8"
        raise StudyError(f"{source}: {message}") from None
    except (yaml.YAMLError, OverflowError, ValueError) as error:  # An escape can be out of range.
        raise StudyError(f"{source}: {error}") from None
    return root


def read_value(text: str, source: str, path: KeyPath, classify: Classifier) -> Any:
    """Return the value `text` of an override of `path`. `source` names it in error messages."""
    if not (text := text if "\n" in text else text.strip()):
        raise StudyError(f"{source}: the value is missing; write null for none")
    root = _compose_document(text, source, is_file=False)
    is_block = root is None or (
        root.style in ("|", ">") if isinstance(root, yaml.ScalarNode) else not root.flow_style  # type: ignore[attr-defined]
    )
    is_whole = root and _get_source_text(root.start_mark, root.end_mark) == text and text[0] != "&"
    if root is None or ("\n" not in text and (is_block or not is_whole)):
        raise StudyError(
            f"{source}: part of {text:.80} is YAML syntax; write a list in [brackets], a mapping "
            f"""in {{braces}}, or '"{text:.80}"' (in a shell) for text"""
        )
    return _Reader(source, False, classify).read_node(root, path)


def read_mapping(path: Path, classify: Classifier) -> tuple[dict[str, Any], SourceLocations]:
    """Return the mapping in the YAML file `path`, and its keys' locations."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StudyError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise StudyError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
    reader = _Reader(str(path), True, classify)
    root = _compose_document(content, str(path), is_file=True)
    value = reader.read_node(root, ()) if root else None
    if not isinstance(value, dict | None):
        raise StudyError(f"{path}: expected lines of `key: value`")
    return value or {}, reader.locations | {"": str(path)}
