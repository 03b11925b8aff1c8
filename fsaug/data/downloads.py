"""Download the official archives into the cache, with torchvision's URLs and checksums."""

import contextlib
import http.client
import socket
from collections.abc import Iterator
from pathlib import Path

from fsaug.data.cache_files import get_cache_directory, stage_cache_file

ARCHIVES = {
    "emnist": ("gzip.zip",),
    "omniglot": ("images_background.zip", "images_evaluation.zip"),
    "cifar100": ("cifar-100-python.tar.gz",),
}
"""The file names of the archives of each data set that can be downloaded."""
_SOCKET_TIMEOUT_SECONDS = 30.0


def download_archives(dataset_name: str) -> Path:
    """Download the data set's missing archives, and return the directory that holds them."""
    directory = get_cache_directory() / "downloads" / dataset_name
    for archive_name in ARCHIVES[dataset_name]:
        if not (directory / archive_name).exists():
            _download_archive(dataset_name, directory / archive_name)
    return directory


@contextlib.contextmanager
def download_file(url: str, path: Path, advice: str) -> Iterator[Path]:
    """Yield a temporary path to download `url` to. It is renamed to `path` if the block succeeds.

    A download error is re-raised as an OSError whose message ends with `advice`.
    """
    with stage_cache_file(path) as temporary:
        # torch's downloaders set no timeout, and a firewall that drops packets would hang them.
        previous_timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(_SOCKET_TIMEOUT_SECONDS)
        try:
            yield temporary
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            reason = str(error).rstrip(".")
            raise OSError(f"could not download {url} ({reason}). Try again, or {advice}") from error
        finally:
            socket.setdefaulttimeout(previous_timeout)


def _download_archive(dataset_name: str, path: Path) -> None:
    """Download one archive. torchvision's data set classes would also extract and unpickle it."""
    from torchvision.datasets import CIFAR100, EMNIST, Omniglot, utils

    if dataset_name == "omniglot":
        url, md5 = f"{Omniglot.download_url_prefix}/{path.name}", Omniglot.zips_md5[path.stem]
    elif dataset_name == "emnist":
        url, md5 = EMNIST.url, EMNIST.md5
    else:
        url, md5 = CIFAR100.url, CIFAR100.tgz_md5
    advice = (
        f"fetch {' and '.join(ARCHIVES[dataset_name])} on another machine, then either copy to "
        f"{path.parent} or give the path with --data"
    )
    with download_file(url, path, advice) as temporary:
        utils.download_url(url, temporary.parent, temporary.name, md5)
