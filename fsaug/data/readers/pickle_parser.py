"""Read the plain data in a pickle without unpickling it.

`pickletools` splits the file into opcodes, and those that describe data are interpreted here. A
global that the file names is never imported or called, only compared with those of a NumPy array.
"""

import pickletools
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from fsaug.data.source_files import SourceFile

_ARRAY_GLOBALS = {
    "numpy.core.multiarray _reconstruct",
    "numpy._core.multiarray _reconstruct",
    "numpy ndarray",
    "numpy dtype",
}
_LITERAL_OPCODES = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINBYTES", "SHORT_BINBYTES", "NONE"),
}
_TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "TUPLE": None}


@dataclass
class _RecordedCall:
    """The arguments of a REDUCE opcode and the state of its BUILD opcode. Nothing is called."""

    arguments: Any
    state: Any = None


def parse_pickle(file: SourceFile) -> dict[str, Any]:
    """Parse a pickled dict of lists, numbers, strings and uint8 arrays.

    Byte strings are returned as Latin-1 text. Raises ValueError for any other content.
    """
    with file.open() as stream:
        try:
            items = _interpret_opcodes(stream).items()
            return {k: _build_array(v) if isinstance(v, _RecordedCall) else v for k, v in items}
        except (AttributeError, LookupError, MemoryError, TypeError, ValueError) as error:
            raise ValueError(
                f"truncated, or not plain data as in the official archive ({error}). "
                "Download the archive again"
            ) from error


def _interpret_opcodes(stream: IO[bytes]) -> Any:
    """Run the data opcodes in `stream` on a stack, and return the resulting value."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop_items(count: int | None) -> list[Any]:
        """Pop `count` items, or if it is None, all since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        items, stack[start:] = stack[start:], []
        return items

    argument: Any
    for opcode, argument, _ in pickletools.genops(stream):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _LITERAL_OPCODES:
                # pickletools returns Python 2's byte strings as Latin-1 text; match that for bytes.
                stack.append(argument.decode("latin-1") if type(argument) is bytes else argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "MARK":
                marks.append(len(stack))
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case name if name in _TUPLE_LENGTHS:
                stack.append(pop_items(_TUPLE_LENGTHS[name]))
            case "APPEND" | "APPENDS":
                items = pop_items(1 if opcode.name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop_items(2 if opcode.name == "SETITEM" else None)
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                name = argument or " ".join(pop_items(2))
                if name not in _ARRAY_GLOBALS:
                    raise ValueError(f"it refers to the global {name[:80]!r}")
                stack.append(name)
            case "REDUCE":
                stack.append(_RecordedCall(pop_items(2)[1]))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _:
                raise ValueError(f"it uses the opcode {opcode.name}")
    return stack.pop()


def _build_array(call: _RecordedCall) -> np.ndarray:
    _, shape, dtype, is_fortran, content = call.state
    if dtype.arguments[0] != "u1":
        raise ValueError("it holds an array that is not uint8")
    values = np.frombuffer(content.encode("latin-1"), np.uint8)
    return values.reshape(shape, order="F" if is_fortran else "C")
