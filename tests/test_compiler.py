import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(bool(os.environ.get("DROPREG_OPTIMISE")), reason="all tests are optimised")
def test_realistic_sizes_on_the_compiler_that_users_run():
    """In a process of its own, since XLA reads its flags only once."""
    tests = Path(__file__).parent / "penalty" / "test_sizes.py"
    flags = {"DROPREG_OPTIMISE": "1", "XLA_FLAGS": os.environ["DROPREG_XLA_FLAGS"]}
    command = [sys.executable, "-m", "pytest", "-n0", "-m", "", "-p", "no:cacheprovider", tests]
    subprocess.run(command, env=os.environ | flags, check=True)
