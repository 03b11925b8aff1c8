"""Decode labelled images into a shared cache, and split them as the paper does."""

from fsaug.data.imageset import ImageSet, load
from fsaug.data.preparation import prepare
from fsaug.data.splits import ClassSplit, split_classes, supports

__all__ = ["ClassSplit", "ImageSet", "load", "prepare", "split_classes", "supports"]
