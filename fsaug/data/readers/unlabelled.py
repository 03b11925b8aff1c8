"""Reader of image files without classes, in any directory structure."""

from collections.abc import Sequence

import numpy as np

from fsaug.data.readers.decoded import DecodedSource
from fsaug.data.readers.image_files import ImageReader, is_image, is_unsupported_image
from fsaug.data.readers.image_files import select_files as select_files
from fsaug.data.source_files import SourceFile
from fsaug.data.value_ranges import ValueRanges


def decode_files(files: Sequence[SourceFile], value_ranges: ValueRanges) -> DecodedSource:
    """Decode the usable images in order of path, as the single class "unlabelled".

    `value_ranges` are those of the labelled images, so that equal values give equal pixels.
    """
    reader = ImageReader(value_ranges)
    reader.read_files(file for file in files if is_image(file) or is_unsupported_image(file))
    if not (paths := sorted(reader.paths)):
        cause = next(iter(reader.problems), "give a directory or an archive of image files")
        raise ValueError(f"no usable unlabelled image was found: {cause}")
    return DecodedSource(
        "unlabelled images",
        reader.stack_images(paths),
        np.zeros(len(paths), np.int64),
        ["unlabelled"],
        sorted(reader.problems),
        large_images=reader.iter_large_images(paths),
    )
