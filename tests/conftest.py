import importlib.util
import os

import jax
import pytest

os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 3)

# Compiling takes most of the time of small tests, and takes half as long without optimisation.
if not os.environ.get("DROPREG_OPTIMISE"):
    jax.config.update("jax_disable_most_optimizations", True)
    flags = os.environ.setdefault("DROPREG_XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
    os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_parallel_codegen_split_count=1"
    collect_ignore = ["penalty/test_sizes.py"]  # test_compiler.py runs them with it


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each compiled kernel takes a few memory maps, and Linux allows a process only 65,530."""
    yield
    jax.clear_caches()


def pytest_make_parametrize_id(val, argname):
    """A file's contents can hold the time, as gzip's do, and all workers must agree on the ids."""
    return argname if isinstance(val, bytes) or (isinstance(val, str) and "\n" in val) else None


def pytest_collection_modifyitems(items):
    """The examples of optional frameworks run only where those are installed."""
    needs = {"from_torch": "torchax", "from_keras": "keras", "from_equinox": "equinox"}
    for item in items:
        module = needs.get(item.name.removeprefix("dropreg.models.frameworks."))
        if module and not importlib.util.find_spec(module):
            item.add_marker(pytest.mark.skip(f"needs {module}"))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one for each program that XLA compiles."""
    jax.random.key(0)  # which compiles too, the first time
    events = []

    def listen(name, _duration, **_):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
