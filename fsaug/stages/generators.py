"""The public import path of `ADAPTED`, the registry of generator stages."""

from fsaug.stages.common.generators import ADAPTED

__all__ = ["ADAPTED"]
