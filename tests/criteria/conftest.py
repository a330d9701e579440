import pytest

from steps_py.train.convergence import LossComparison


@pytest.fixture
def disable_restarts(monkeypatch):
    """For single updates that are large enough to compare, and so may raise the loss."""
    monkeypatch.setattr(LossComparison, "find_failure", lambda *_, **__: None)
