import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Idle threads of NumPy and LightGBM spin, and take the cores from the engines and the other tests.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = [
    f"tests.{name}" for name in ("clocks", "engines", "entries", "indices", "matrix", "parallel", "quick", "tap")
]

# A developer's own cluster must not take the place of a test's.
for _name in ("CLOUD_ID", "API_KEY", "USER", "PASSWORD"):
    os.environ.pop(f"ESFUSION_{_name}", None)

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """Keeps bytes out of a test's id. Archives hold the time, and workers whose ids differ refuse to run."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def data():
    """The folder with public test collections and published answers, which are not ours to redistribute."""
    from tests.engines import unavailable  # not above, where it would load before pytest can make it a plugin

    if not os.environ.get("ESFUSION_TEST_DATA"):
        unavailable("set ESFUSION_TEST_DATA to a folder with datasets/ and spec/ (see CONTRIBUTING.md)")
    return Path(os.environ["ESFUSION_TEST_DATA"])
