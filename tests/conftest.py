import atexit
import os
import shutil
import signal
import tempfile
from pathlib import Path

# Before Ray is imported: keep it on this machine. Without the bootstrap file it asks cloud metadata
# addresses where it runs, and without the last variable it uses the machine's outside address.
HOME = tempfile.mkdtemp(prefix="mbmpo-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
Path(HOME, "ray_bootstrap_config.yaml").write_text("{}\n")
os.environ |= {
    "HOME": HOME,
    "PYTHONPATH": str(Path(__file__).parent.parent),
    "OMP_NUM_THREADS": "1",
    "MUJOCO_GL": "disable",  # Or dm_control, where installed, warns that there is no display.
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
for name in ("RAY_ADDRESS", "XDG_STATE_HOME"):
    os.environ.pop(name, None)
# The tests start about a hundred processes. Spare them compiling, and Ray its idle workers.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.register_profile("long", max_examples=500, deadline=None, derandomize=False, database=None)
settings.load_profile("quick")

CPUS = 4
LONGEST_FILES = ("test_docs.py", "test_learning.py", "test_cuda.py", "test_train.py")


def pytest_collection_modifyitems(items):
    """Starts with the longest files, so that no worker is left with one of them at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    """The tests press it. A shell's background job ignores it, and Tune leaves its handler behind."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path_factory, monkeypatch):
    """Keeps one test from hearing of the journals that others left behind."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def ray_cluster():
    """A local Ray with more logical CPUs than we have cores. It stays up for the next test."""
    import ray

    if not ray.is_initialized():
        ray.init(address="local", num_cpus=CPUS, include_dashboard=False)
    return ray


@pytest.fixture
def no_ray():
    """For tests that start Ray themselves."""
    import ray

    ray.shutdown()
    yield ray
    ray.shutdown()


@pytest.fixture
def build(ray_cluster):
    """Builds algorithms from configs, and stops them afterwards."""
    built = []

    def build(config):
        built.append(config.build_algo())
        return built[-1]

    yield build
    for algo in built:
        algo.stop()
