"""Split a stage's `command` into words, and replace its placeholders with values.

A value never becomes shell text: where a shell runs the command, it is an environment variable.
"""

import itertools
import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from sweep.planning.nested_values import flatten_params

PARAMETER_PLACEHOLDERS = ("args", "overrides", "other_args", "other_overrides")
"""Each gives several arguments. `other_` leaves out parameters with a placeholder of their own."""
SHELL_NAMES = ("sh", "bash", "dash", "zsh", "ksh")

_NAME = r"(?:[^\W\d]|[+~])[\w.+@/-]*"
_PLACEHOLDER = re.compile(rf"\{{(?P<literal>\{{{_NAME}\}})\}}|(?<!\$)\{{(?P<name>{_NAME})\}}")
_DOTTED_PATH = r"(?P<path>(?<![^\s=])\.[\w.-]+/[\w./-]*)"
_SHELL_TOKEN = re.compile(rf"""{_PLACEHOLDER.pattern}|{_DOTTED_PATH}|\\["'\\$`]|\$\(|["'()]""")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[|&;<>`$*]|(?:^|[\s=])~/|^\w+=|(?:^|\s)#")
_SHELL_WORDS = ("bash", "-e", "-o", "pipefail", "-c")
_HYDRA_ASSIGNMENT = re.compile(r"([+~]*[\w.@/]+=)(.*)", re.DOTALL)
_HYDRA_PLAIN_TEXT = re.compile(r"(?!(?i:true|false|null|inf|nan)$)[A-Za-z_/][\w/.:+@-]*", re.ASCII)


class Invocation(NamedTuple):
    """A program's arguments, and the environment variables that its shell text refers to."""

    arguments: list[str]
    variables: dict[str, str]


def split_command(command: str | Sequence[str]) -> list[str]:
    """Return the words of `command`. Text with shell syntax becomes an argument of `bash -c`.

    Raises:
        ValueError: `command` is empty, has an unclosed quote or has several lines.
    """
    if isinstance(command, str):
        text = re.sub(r"\\\r?\n", "", command).strip()
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise ValueError(f"{str(error).lower()} in {text}") from None
        unquoted = _QUOTED.sub("_", text)
        if "\n" in unquoted:
            raise ValueError("it has several lines; end each but the last with \\, or with && \\")
        double_quoted = (part for part in _QUOTED.findall(text) if part[0] == '"')
        has_expansion = any(re.search(r"(?<!\\)[$`]", part) for part in double_quoted)
        if has_expansion or _SHELL_SYNTAX.search(unquoted):
            _check_no_inner_shell(words)
            words = [*_SHELL_WORDS, text]
    else:
        words = list(command)
    if not words or not words[0]:
        raise ValueError("give a program and its arguments, like python train.py {args}")
    return words


def list_leading_words(words: Sequence[str]) -> list[str]:
    """Return the first program in `words` with its arguments, as far as no shell changes them."""
    if tuple(words[:-1]) != _SHELL_WORDS:
        return list(words)
    inner_words = itertools.dropwhile(re.compile(r"\w+=").match, shlex.split(words[-1]))
    return list(itertools.takewhile(lambda word: not _SHELL_SYNTAX.search(word), inner_words))


def _check_no_inner_shell(words: Sequence[str]) -> None:
    index = find_shell_text(words)
    if index is not None and list_placeholders([words[index]]):
        raise ValueError(
            f"a value in {words[index]!r} would be shell text for a second shell; "
            "pass it as an argument after that text"
        )


def find_shell_text(words: Sequence[str]) -> int | None:
    """Return the index of the word that follows a shell's option `-c`, if there is one."""
    is_shell_option = False
    for index, word in enumerate(words[:-1]):
        if is_shell_option and re.fullmatch("-[a-z]*c[a-z]*", word):
            return index + 1
        is_option = word.startswith("-") or re.fullmatch("-[a-z]*o", words[index - 1]) is not None
        is_shell_option = PurePath(word).name in SHELL_NAMES or (is_shell_option and is_option)
    return None


def list_placeholders(words: Iterable[str]) -> list[str]:
    """Return the name of each placeholder in `words`."""
    return [m["name"] for word in words for m in _PLACEHOLDER.finditer(word) if m["name"]]


def is_named(parameter: str, placeholders: Iterable[str]) -> bool:
    """Return whether one of `placeholders` is the dotted name `parameter`, or encloses it."""
    return any(f"{parameter}.".startswith(f"{name}.") for name in placeholders)


def _format_text(value: Any) -> str:
    if isinstance(value, str | PurePath):
        return str(value)
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def _format_option(name: str, value: Any) -> list[str]:
    """Return the arguments that give argparse's option `name` the `value`."""
    if value is None or isinstance(value, bool):
        return [f"--{name}"] if value else []
    if isinstance(value, list):
        return [f"--{name}", *map(_format_text, value)]
    return [f"--{name}={_format_text(value)}"]


def _format_hydra_value(value: Any) -> str:
    """Return `value` in Hydra's override grammar, which then gives the same type and content."""
    if isinstance(value, list):
        return f"[{','.join(map(_format_hydra_value, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{k}:{_format_hydra_value(v)}' for k, v in value.items())}}}"
    text = _format_text(value)
    if not isinstance(value, str | PurePath) or _HYDRA_PLAIN_TEXT.fullmatch(text):
        return text
    escaped = re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + (m[2] and "\\'"), text)
    return f"'{escaped}'"


def _get_nested(params: Mapping[Any, Any], name: str) -> Any:
    """Return the parameter, or the dict of parameters, that has the dotted `name`."""
    for key, value in params.items():
        if name == str(key):
            return value
        if name.startswith(f"{key}.") and isinstance(value, dict):
            return _get_nested(value, name.removeprefix(f"{key}."))
    raise KeyError(name)


class CommandTemplate:
    """The `words` of a command, with the values of one trial.

    Args:
        words: The result of `split_command`.
        params: The trial's nested parameters.
        properties: The values of the other placeholders, such as `dir` and `inputs.STAGE`.
    """

    def __init__(
        self, words: Sequence[str], params: dict[str, Any], properties: Mapping[str, Any]
    ) -> None:
        self._words, self._params, self._properties = words, params, properties
        self._names = list_placeholders(words)
        self._is_hydra = any(name.endswith("overrides") for name in self._names) or any(
            word.startswith("hydra.") for word in words
        )

    def expand(self, convert: Callable[[str], str] = str) -> Invocation:
        """Return the invocation. `convert` is applied to each argument, value and dotted path."""
        invocation, shell_index = Invocation([], {}), find_shell_text(self._words)
        for index, word in enumerate(self._words):
            if index == shell_index:
                invocation.arguments.append(self._expand_shell(word, invocation.variables, convert))
            else:
                invocation.arguments.extend(map(convert, self._expand_word(word)))
        return invocation

    def _get_value(self, name: str) -> Any:
        if name in self._properties:
            return self._properties[name]
        flat_params = flatten_params(self._params)
        if name not in PARAMETER_PLACEHOLDERS:
            return flat_params[name] if name in flat_params else _get_nested(self._params, name)
        omitted = self._names if name.startswith("other_") else ()
        items = [(key, value) for key, value in flat_params.items() if not is_named(key, omitted)]
        if name.endswith("args"):
            return [argument for item in items for argument in _format_option(*item)]
        return [f"{key}={_format_hydra_value(value)}" for key, value in items]

    def _list_arguments(self, name: str) -> list[str]:
        """Return the arguments of a placeholder that is a whole word: one for each list item."""
        value = self._get_value(name)
        return list(map(_format_text, value if isinstance(value, list) else [value]))

    def _expand_word(self, word: str) -> list[str]:
        if (match := _PLACEHOLDER.fullmatch(word)) and match["name"]:
            return self._list_arguments(match["name"])
        assignment = _HYDRA_ASSIGNMENT.fullmatch(word) if self._is_hydra else None
        if assignment and (match := _PLACEHOLDER.match(assignment[2])) and match["name"]:
            value = self._get_value(match["name"])
            if match[0] != assignment[2]:
                value = self._substitute(assignment[2])
            return [assignment[1] + _format_hydra_value(value)]
        if match := _PLACEHOLDER.match(word):
            paths = self._properties.get(match["name"])
            if isinstance(paths, list):  # `{inputs.STAGE}/model.pt` of a gathered stage.
                return [f"{path}{self._substitute(word[match.end() :])}" for path in paths]
        return [self._substitute(word)]

    def _substitute(self, text: str) -> str:
        return _PLACEHOLDER.sub(
            lambda match: match["literal"] or _format_text(self._get_value(match["name"])), text
        )

    def _expand_shell(
        self, text: str, variables: dict[str, str], convert: Callable[[str], str]
    ) -> str:
        """Return `text` with each placeholder as references to new entries of `variables`."""
        quotes = [""]  # The open quote, for the text and for each enclosing `$(` or `(`.

        def add_variable(value: str) -> str:
            variables[name := f"FSAUG_ARGUMENT_{len(variables)}"] = convert(value)
            return f'"${{{name}}}"'

        def replace_token(match: re.Match[str]) -> str:
            token, quote = match[0], quotes[-1]
            if name := match["name"]:
                neighbours = text[: match.start()][-1:] + text[match.end() :][:1]
                if quote or neighbours.strip(" \t\n;|&)"):
                    return quote + add_variable(_format_text(self._get_value(name))) + quote
                return " ".join(map(add_variable, self._list_arguments(name)))
            if match["path"] and convert(token) != token:
                return quote + add_variable(token) + quote
            if token in ("'", '"') and quote in ("", token):
                quotes[-1] = "" if quote else token
            elif token == "\\'" and quote == "'":
                quotes[-1] = ""
            elif (token == "$(" and quote != "'") or (token == "(" and not quote):
                quotes.append("")
            elif token == ")" and not quote and len(quotes) > 1:
                quotes.pop()
            return match["literal"] or token

        return _SHELL_TOKEN.sub(replace_token, text)
