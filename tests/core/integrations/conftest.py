from tests.support.gradients import gradients  # noqa: F401 - a fixture
