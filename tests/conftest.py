import processes
import pytest
import torch
import toys
from hypothesis import settings

from cl_lightning.vim.scan import back_ends

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", help="run only the tests whose fixture `device` is this one, such as cuda")


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--device"):
        parametrised = [item for item in items if hasattr(item, "callspec")]
        items[:] = [item for item in parametrised if item.callspec.params.get("device") == chosen]


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """Give each test an empty cache and working folder, a seed, and no earlier test's choice of a scan."""
    monkeypatch.setattr(back_ends, "_chosen", {})
    monkeypatch.delenv(back_ends.VARIABLE, raising=False)
    monkeypatch.setenv("CL_LIGHTNING_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_port(monkeypatch):
    """For the ranks that a command starts itself. Lightning would let go of a free port before it uses it."""
    with processes.reserved_port() as port:
        monkeypatch.setenv("MASTER_PORT", str(port))
        yield


@pytest.fixture(scope="session")
def toy_clip(tmp_path_factory):
    return toys.write_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture
def features(tmp_path):
    return toys.write_features(tmp_path / "features")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def shared():
    if not toys.SHARED.is_dir():
        pytest.skip("needs the data sets in ../shared")
    return toys.SHARED


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.empty(0, device=request.param).device
