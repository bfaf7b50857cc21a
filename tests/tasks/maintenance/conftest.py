import pytest

from tests.tasks.daily_logs import create_ingested_project


@pytest.fixture
def project(tmp_path):
    """Return a project that has ingested the items a, b and c on each of six days."""
    return create_ingested_project(tmp_path / "shop")
