import pytest
from cpp.building import CACHE


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Extracted code stays out of the home folder."""
    monkeypatch.setenv("PT2KIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "aoti"


@pytest.fixture
def shared_cache(cache, monkeypatch):
    """The C++ runtime takes too long to be built for each test."""
    monkeypatch.setenv("PT2KIT_CACHE", str(CACHE))
