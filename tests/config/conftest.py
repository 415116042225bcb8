import pytest

from flame.config.loading import load_config


@pytest.fixture
def load(tmp_path):
    """Load a recipe, given as text or bytes, with flags on top."""

    def load(recipe, *flags):
        path = tmp_path / "my recipe.toml"
        path.write_bytes(recipe if isinstance(recipe, bytes) else recipe.encode())
        return load_config(["--job.config_file", str(path), *flags])

    return load
