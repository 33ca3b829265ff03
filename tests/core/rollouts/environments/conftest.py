import pytest

from greenroom.core.rollouts.environments.registry import make_environment


@pytest.fixture
def make(tmp_path):
    """An environment by name, with plug-ins from tmp_path."""
    return lambda name, **options: make_environment(name, options, tmp_path)
