"""Find the images that are copies of one another: exact, re-encoded or resized.

Two images are copies if they differ little, both in relation to their contrast and in relation to
their other neighbours. The second condition keeps apart images that are alike by nature, such as
handwritten ones or a fixed camera's photographs of equal parts.
"""

import numpy as np

from fsaug.data.imageset import find_originals

_MAX_BLOCK_DIFFERENCE = 3.0
"""The largest RMS difference between copies at 4×4 pixels, in grey levels."""
_MAX_CONTRAST_RATIO = 0.2
"""The largest RMS difference between copies at 16×16, relative to the standard deviation."""
_MAX_NEIGHBOUR_RATIO = 0.2
"""The largest difference between copies at 8×8, relative to that from neighbour _NEIGHBOUR_RANK."""
_NEIGHBOUR_RANK, _CANDIDATE_COUNT = 8, 32
_CHUNK_ROW_COUNT = 512


def find_copies(images: np.ndarray) -> np.ndarray:
    """Return, for each uint8 C×32×32 image, the index of the first image that it is a copy of."""
    from scipy.sparse import coo_array, csgraph

    originals = find_originals(images)
    distinct_rows = np.flatnonzero(originals == np.arange(len(images)))
    first, second = _find_similar_pairs(images, distinct_rows).T
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(len(images), len(images)))
    _, components = csgraph.connected_components(graph, directed=False)
    return np.unique(components, return_index=True)[1][components[originals]]


def _downsample(images: np.ndarray, side: int) -> np.ndarray:
    """Return the means of N×C×32×32 `images` over side×side blocks."""
    factor = images.shape[2] // side
    rows = images.reshape(*images.shape[:2], side, factor, -1).sum(3, dtype=np.float32)
    return rows.reshape(*images.shape[:2], side, side, factor).sum(4) / factor**2


def _find_similar_pairs(images: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the pairs of indices among `rows` whose images are copies, as an N×2 array."""
    from scipy.spatial import KDTree

    if len(rows) < 3:  # there is no other neighbour to compare with
        return np.zeros((0, 2), np.int64)
    chunks = np.split(rows, range(_CHUNK_ROW_COUNT, len(rows), _CHUNK_ROW_COUNT))
    thumbnails = np.concatenate([_downsample(images[chunk], 8) for chunk in chunks])
    points = _downsample(thumbnails, 4).mean(1).reshape(len(rows), -1)
    thumbnails, tree = thumbnails.reshape(len(rows), -1), KDTree(points)
    radius = _MAX_BLOCK_DIFFERENCE * np.sqrt(points.shape[1])
    nearest_distances = tree.query(points, [2], eps=1, distance_upper_bound=2 * radius)[0][:, 0]
    pairs = []
    for index in np.flatnonzero(np.isfinite(nearest_distances)):
        distances, candidates = tree.query(points[index], min(_CANDIDATE_COUNT, len(rows)), eps=1)
        differences = np.linalg.norm(thumbnails[candidates] - thumbnails[index], axis=1)
        limit = _MAX_NEIGHBOUR_RATIO * np.sort(differences)[: _NEIGHBOUR_RANK + 1][-1]
        for other in candidates[(differences <= limit) & (distances <= radius)]:
            if other != index and _has_same_content(images[rows[[index, other]]]):
                pairs.append(rows[[index, other]])
    return np.array(pairs, np.int64).reshape(-1, 2)


def _has_same_content(pair: np.ndarray) -> bool:
    first, second = _downsample(pair, 16).mean(1)
    return bool(np.sqrt(np.square(first - second).mean()) <= _MAX_CONTRAST_RATIO * first.std())
