"""Merge the spellings of one class name that differ in white space or case."""

from collections import Counter, defaultdict
from collections.abc import Sequence


def merge_spellings(names: Sequence[str], origins: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the class name for each of `names`, and a problem for each ambiguous name.

    `origins` has the split or label file of each name. White space never separates classes. Case
    does if one origin has both spellings, as with the letters A and a.
    """
    names = [" ".join(name.split()) or name for name in names]
    counts = Counter(names)
    spellings: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name, origin in set(zip(names, origins, strict=True)):
        spellings[name.casefold()][origin].add(name)
    replacements: dict[str, str] = {}
    problems = []
    for names_by_origin in spellings.values():
        variants = sorted(set().union(*names_by_origin.values()))
        if all(len(found) == 1 for found in names_by_origin.values()):
            replacements |= dict.fromkeys(variants, max(variants, key=counts.__getitem__))
        elif len(variants[0]) > 1:
            problems.append(
                f"{' and '.join(variants)} differ only in case, and are read as separate classes. "
                "If they are one class, use one spelling"
            )
    return [replacements.get(name, name) for name in names], problems
