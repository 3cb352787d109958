import gc
import itertools
import os

import pytest
from hypothesis import settings

import raysim

gc.set_threshold(20_000)  # as the command does, for quicker imports

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RAYSIM_CACHE"] = str(cache := tmp_path_factory.mktemp("cache"))
    if "PYTEST_XDIST_WORKER" in os.environ:  # the processes of one test run compile the kernels once between them
        (kernels := tmp_path_factory.getbasetemp().parent / "kernels").mkdir(exist_ok=True)
        (cache / "kernels").symlink_to(kernels)
    os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session")
def warm_ray():
    """One real local Ray with warm actors for all the tests that need one."""
    with raysim.session():
        yield


@pytest.fixture
def train(tmp_path):
    """Runs a config into a new folder, in this process unless `workers` says otherwise."""
    counter = itertools.count()

    def run(config, overrides=None, workers=0, **options):
        overrides = {"resources.workers": workers, "resources.gpus_per_worker": 0, **(overrides or {})}
        options = {"out": tmp_path / f"run{next(counter)}", "progress": False, "report": False, **options}
        return raysim.run(config, overrides, **options)

    return run
