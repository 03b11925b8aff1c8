"""Find the stated values of secret parameters, and mask them."""

from collections.abc import Collection, Iterator
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from sweep.planning.nested_values import get_fields, iter_values, map_values

_SECRET_TYPES = (SecretStr, SecretBytes, Secret)
_MASK = "**********"
_MIN_SUBSTRING_LENGTH = 6
"""A shorter secret is masked only where it is a whole value, since it may occur by chance."""


def reveal_secret(value: Any) -> Any:
    """Return the content of `value` if it is one of pydantic's secret types, and else `value`."""
    return value.get_secret_value() if isinstance(value, _SECRET_TYPES) else value


def _iter_texts(value: Any) -> Iterator[str]:
    """Yield each non-empty string and each number in `value` as text."""
    for item in iter_values(value):
        if isinstance(item, bytes):
            yield item.decode(errors="replace")
        elif isinstance(item, str | int | float) and not isinstance(item, bool) and item != "":
            yield str(item)


def _iter_stated_secrets(stated: Any, typed: Any) -> Iterator[str]:
    """Yield the values of `stated` at the positions where `typed` has a secret."""
    if isinstance(typed, _SECRET_TYPES):
        yield from _iter_texts(reveal_secret(stated))
    elif isinstance(stated, dict):
        for key, item in (typed if isinstance(typed, dict) else get_fields(typed) or {}).items():
            yield from _iter_stated_secrets(stated.get(key), item)
    elif isinstance(stated, list | tuple) and isinstance(typed, list | tuple):
        for pair in zip(stated, typed, strict=False):
            yield from _iter_stated_secrets(*pair)


def find_secrets(stated: dict[str, Any], instance: BaseModel) -> set[str]:
    """Return the values in `stated` that are secrets of `instance`.

    A secret that the model reads from the environment is not included, so it is never stored.
    """
    contents = [v.get_secret_value() for v in iter_values(instance) if isinstance(v, _SECRET_TYPES)]
    if not contents:
        return set()
    texts = set(_iter_texts(contents))
    matches = {text for text in _iter_texts(stated) if mask_secrets(text, texts) != text}
    return matches | set(_iter_stated_secrets(stated, instance))


def mask_secrets(value: Any, secrets: Collection[str]) -> Any:
    """Return the JSON-like `value` with each of `secrets` replaced by asterisks."""

    def mask_leaf(leaf: Any) -> Any:
        if str(leaf) in secrets:
            return _MASK
        if isinstance(leaf, str):
            for secret in sorted(secrets, key=len, reverse=True):
                if len(secret) >= _MIN_SUBSTRING_LENGTH:
                    leaf = leaf.replace(secret, _MASK)
        return leaf

    return map_values(value, mask_leaf) if secrets else value
