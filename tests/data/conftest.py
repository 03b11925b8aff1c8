import pytest


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """An empty cache for each test, so that no test reuses another's decoded data."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FSAUG_CACHE", str(directory))
    return directory
