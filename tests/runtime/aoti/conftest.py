import pytest

from pt2kit.compat.inductor import LoadedCode


@pytest.fixture
def compiled_calls(monkeypatch):
    """Gets an item for each call that reaches compiled code."""
    calls, run = [], LoadedCode.run
    monkeypatch.setattr(LoadedCode, "run", lambda *args: calls.append(None) or run(*args))
    return calls
