import jax
import pytest


@pytest.fixture
def users_mix_types():
    """Claims run on threads, which see only the global setting."""
    jax.config.update("jax_numpy_dtype_promotion", "standard")
    yield
    jax.config.update("jax_numpy_dtype_promotion", "strict")
