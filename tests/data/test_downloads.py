import hashlib

import pytest
from torchvision.datasets import CIFAR100, EMNIST, Omniglot

from fsaug.data import load, prepare
from tests.data import dataset_writers
from tests.data.loopback import serve_files


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """A server of small archives, with torchvision's URLs and checksums patched to match."""
    archives = {
        "gzip.zip": dataset_writers.make_emnist_files(),
        CIFAR100.filename: dataset_writers.make_cifar_python_files(),
    }
    archives |= {
        f"{part}.zip": dataset_writers.make_omniglot_files(part) for part in Omniglot.zips_md5
    }
    with serve_files(monkeypatch) as host:
        host.files = {
            n: dataset_writers.write_files(tmp_path / n, f).read_bytes()
            for n, f in archives.items()
        }
        md5 = {name: hashlib.md5(content).hexdigest() for name, content in host.files.items()}
        monkeypatch.setattr(EMNIST, "url", f"{host.url}/gzip.zip")
        monkeypatch.setattr(EMNIST, "md5", md5["gzip.zip"])
        monkeypatch.setattr(CIFAR100, "url", f"{host.url}/{CIFAR100.filename}")
        monkeypatch.setattr(CIFAR100, "tgz_md5", md5[CIFAR100.filename])
        monkeypatch.setattr(Omniglot, "download_url_prefix", host.url)
        monkeypatch.setattr(Omniglot, "zips_md5", {p: md5[f"{p}.zip"] for p in Omniglot.zips_md5})
        yield host


@pytest.mark.parametrize(("name", "count"), [("emnist", 5), ("omniglot", 80), ("cifar100", 6)])
def test_dataset_is_downloaded_once(host, name, count):
    directory = prepare(name)
    assert len(load(directory).images) == count
    assert host.requests
    host.requests.clear()
    assert prepare(name) == directory
    assert host.requests == []


@pytest.mark.parametrize("fault", ["absent", "truncated", "replaced"])
def test_failed_download_gives_manual_steps_and_can_be_retried(host, cache_directory, fault):
    valid_files = host.files
    host.files = {"absent": {}, "truncated": valid_files, "replaced": {"gzip.zip": b"<html>"}}[
        fault
    ]
    host.truncate = fault == "truncated"
    with pytest.raises(OSError, match=r"could not download http.*fetch gzip.zip .*--data"):
        prepare("emnist")
    assert not [file for file in cache_directory.rglob("*") if file.is_file()]
    host.files, host.truncate = valid_files, False
    assert load(prepare("emnist")).class_names == list("0AL")


def test_archive_copied_to_directory_in_error_is_used(host, cache_directory):
    host.files.clear()
    with pytest.raises(OSError, match=f"copy to {cache_directory}/downloads/emnist "):
        prepare("emnist")
    dataset_writers.write_files(
        cache_directory / "downloads/emnist/gzip.zip", dataset_writers.make_emnist_files()
    )
    assert load(prepare("emnist")).class_names == list("0AL")
