import asyncio
import contextlib
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

from sandloop.actors.errors import BadInputError
from sandloop.actors.process import heavy_imports
from sandloop.actors.sandboxes.backends import open_backend
from sandloop.actors.sandboxes.settings import SandboxSettings
from sandloop.orchestrator.config.ray_environment import prepare_ray_environment

ROOT = Path(__file__).parent.parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A worker takes a whole file at a time, so a long file that starts late would leave the other workers idle.
# Files that mostly compute take turns with files that mostly wait.
LONGEST_FIRST = (
    "tests/e2e/test_install.py",
    "tests/e2e/test_stopping.py",
    "tests/actors/sandboxes/test_opensandbox.py",
    "tests/actors/leases/",
    "tests/e2e/test_training.py",
    "tests/actors/recovery/",
    "tests/e2e/",
    "tests/gpu/test_check.py",
    "tests/orchestrator/cluster/",
    "tests/release/",
    "tests/actors/",
)
# A test that needs one of these, or a backend's service, is marked `slow`.
SLOW_FIXTURES = ("ray_cluster", "smollm_folder", "image_root", "base_tar")
pytest_plugins = [
    "tests.support.command",
    "tests.support.exports",
    "tests.support.images",
    "tests.support.installs",
    "tests.support.pythons",
    "tests.support.services.fixtures",
    "tests.support.runners",
    "tests.support.teachers",
]

os.environ.pop("RAY_ADDRESS", None)
# Otherwise each of hundreds of processes would compile the source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
prepare_ray_environment()
os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    # Otherwise the threads of a test's own model would spin on the core that the other test needs.
    "OMP_WAIT_POLICY": "PASSIVE",
    # So that runs and their actors find the plug-ins in tests/support.
    "PYTHONPATH": str(ROOT),
}
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def _fail_skips_in_ci(report):
    if report.skipped and os.environ.get("CI") and "/test_gpu.py" not in report.nodeid:
        report.outcome = "failed"
        report.longrepr = f"CI must run every test, but: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with heavy_imports():
        return (yield)


def _needs_a_service(item):
    # It is a plug-in, which pytest must be the first to import.
    from tests.support.services.fixtures import HOSTED, ON_AN_IMAGE

    backends = (*HOSTED, ON_AN_IMAGE)
    fixtures = {*SLOW_FIXTURES, *(f"{name}_service" for name in backends)}
    backend = getattr(item, "callspec", None) and item.callspec.params.get("backend_name")
    return backend in backends or not fixtures.isdisjoint(item.fixturenames)


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    for item in filter(_needs_a_service, items):
        item.add_marker(pytest.mark.slow)

    def place(item):
        return next((n for n, start in enumerate(LONGEST_FIRST) if item.nodeid.startswith(start)), len(LONGEST_FIRST))

    items.sort(key=place)


async def _skip_unless_usable(name):
    if name == "bubblewrap" and not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed (apt install bubblewrap)")
    try:
        await open_backend(SandboxSettings(backend=name))
    except BadInputError as error:
        pytest.skip(str(error))
    return name


@pytest.fixture(scope="session")
def bubblewrap():
    return asyncio.run(_skip_unless_usable("bubblewrap"))


@pytest.fixture(scope="session")
def nono():
    return asyncio.run(_skip_unless_usable("nono"))


@pytest.fixture(params=["bubblewrap", "nono"])
def backend_name(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def root_user(bubblewrap):
    if os.geteuid():
        pytest.skip("only root can change its user and mounts for this test")


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the HumanEval and MBPP files in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def smollm_folder(tmp_path_factory):
    """Fetched file by file, as a run does: a mirror of the Hub may serve a model's files and not their listing."""
    from huggingface_hub import hf_hub_download

    folder = tmp_path_factory.mktemp("smollm")
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    try:
        for file in files:
            (folder / file).symlink_to(hf_hub_download(SMOLLM, file))
    except Exception as error:
        pytest.skip(f"{SMOLLM} cannot be downloaded: {error}")
    return folder


@pytest.fixture(scope="session")
def smollm(smollm_folder):
    return SMOLLM


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def ray_cluster():
    from sandloop.orchestrator.cluster.ray_session import ray_session

    with ray_session():
        # It polls the log of every actor that there ever was, ten times a second, and no test reads what it sends.
        for process in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if any(word.endswith("/log_monitor.py") for word in process.cmdline()):
                    process.kill()
        yield


@pytest.fixture
def joined(ray_cluster, monkeypatch):
    """The test's runs join a Ray that is already up, as on a cluster. Starting one would be half of their time."""
    import ray

    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
