"""Infer the class of each image file from its directory, and recognise splits such as train/."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import PurePosixPath

_SPLIT_WORDS = {
    "train": ("train", "training", "trainset", "trainval"),
    "validation": ("val", "valid", "validation", "valset", "dev", "eval", "evaluation"),
    "test": ("test", "testing", "testset", "holdout"),
    "unlabelled": ("pred", "predict", "prediction", "unlabeled", "unlabelled"),
}
_SPLITS_BY_WORD = {word: split for split, words in _SPLIT_WORDS.items() for word in words}


@dataclass(frozen=True)
class DirectoryLayout:
    """The directories of a source whose subdirectories are classes."""

    class_parents: set[PurePosixPath]
    has_splits: bool = False
    problems: list[str] = field(default_factory=list)

    def find_class_directory(self, directory: PurePosixPath) -> PurePosixPath | None:
        """Return the class directory that is or contains `directory`, or None."""
        paths = (directory, *directory.parents)
        return next((p for p in paths if p.name and p.parent in self.class_parents), None)


def find_split(name: str) -> str | None:
    """Return the split that a name such as `seg_train` or `TestImages` refers to, or None."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next((_SPLITS_BY_WORD[word] for word in words if word in _SPLITS_BY_WORD), None)


def infer_layout(image_paths: Collection[PurePosixPath]) -> DirectoryLayout:
    """Find the directories that hold the classes of `image_paths`."""
    children: dict[PurePosixPath, set[PurePosixPath]] = defaultdict(set)
    for directory in {path.parent for path in image_paths}:
        for path in (directory, *directory.parents)[:-1]:
            children[path.parent].add(path)

    def skip_enclosing_directories(directory: PurePosixPath) -> PurePosixPath:
        while len(children[directory]) == 1 and children[child := min(children[directory])]:
            directory = child
        return directory

    root = skip_enclosing_directories(PurePosixPath())
    splits = {path for path in children[root] if find_split(path.name)}
    others = children[root] - splits
    kinds = {find_split(path.name) for path in splits}
    # A class may be named `train` or `test tube`, so one such name among others means nothing.
    if not splits or (others and (len(kinds) < 2 or len(others) > len(splits))):
        return DirectoryLayout({root}, problems=_describe_parallel_directories(root, children))
    parents = set(map(skip_enclosing_directories, splits))

    def list_names(parent: PurePosixPath) -> set[str]:
        return {path.name.strip().casefold() for path in children[parent]}

    class_names = set().union(*(list_names(p) for p in parents if len(children[p]) > 1))
    # A split's only subdirectory, such as test/images/, is a class only if another split has it.
    parents |= set(map(skip_enclosing_directories, others))
    return DirectoryLayout({p for p in parents if list_names(p) & class_names}, has_splits=True)


def _describe_parallel_directories(
    root: PurePosixPath, children: dict[PurePosixPath, set[PurePosixPath]]
) -> list[str]:
    """Return a problem if all classes have the same subdirectories, which may be the classes."""
    name_sets = {frozenset(path.name for path in children[child]) for child in children[root]}
    if len(children[root]) < 2 or len(name_sets) > 1:
        return []
    if len(names := sorted(name_sets.pop())) < 2 or all(map(find_split, names)):
        return []
    return [
        f"directories such as {min(children[root])} are read as the classes, but all have the "
        f"subdirectories {names[0]} and {names[1]}. If those are the classes, give the upper "
        "directories names such as train-1 and train-2"
    ]
