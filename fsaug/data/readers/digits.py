"""Reader of the 8×8 digits that scikit-learn includes."""

from fsaug.data import pixels
from fsaug.data.readers.decoded import DecodedSource, encode_labels
from fsaug.data.value_ranges import scale_values

_MAX_PIXEL_VALUE = 16


def decode_digits() -> DecodedSource:
    """Load the digits and resize them to 32×32."""
    from sklearn.datasets import load_digits  # takes a second, so import it only on a cache miss

    digits = load_digits()
    images = pixels.resize_images(scale_values(digits.images[:, None], (0, _MAX_PIXEL_VALUE)))
    return DecodedSource("scikit-learn's digits", images, *encode_labels(digits.target))
