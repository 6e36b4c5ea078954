import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Extracted code stays out of the home folder."""
    monkeypatch.setenv("PT2KIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "aoti"
