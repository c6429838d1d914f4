import os
from tempfile import TemporaryDirectory


def pytest_configure(config):
    """Keep the tests' notes out of the user's own folder."""
    home = TemporaryDirectory()
    config.add_cleanup(home.cleanup)
    os.environ["DIFFUSION_KIT_HOME"] = home.name
