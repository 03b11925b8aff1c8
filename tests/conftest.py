import os
from pathlib import Path

import pytest

# Before torch is imported. There are more pytest workers than cores, so more threads only contend.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Some mirrors advise a timeout of years, which overflows epoll if httpcore2 waits for a connection.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSAUG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory that holds emnist/, omniglot/ and cifar100_100x60.tar.gz."""
    directory = os.environ.get("FSAUG_TEST_DATA")
    if not directory:
        pytest.skip("set FSAUG_TEST_DATA to a directory of real images")
    return Path(directory).resolve()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With FSAUG_NO_SKIPS set, fail every skipped test except those that need a GPU."""
    report = yield
    if report.skipped and os.environ.get("FSAUG_NO_SKIPS") and "cuda" not in item.keywords:
        report.outcome = "failed"
        report.longrepr = f"this test may not be skipped here: {report.longrepr[-1]}"
    return report
