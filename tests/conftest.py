import compileall
import functools
import os

import pytest
from hypothesis import settings

from firecell import Sandbox
from support import BACKENDS, IMAGE_DATA_DIR, REPOSITORY, TOKEN, Gateway

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")

# A developer's own settings must not send the tests to a real gateway.
for name in ("FIRECELL_URL", "FIRECELL_TOKEN", "FIRECELL_BACKEND", "FIRECELL_CONFIG"):
    os.environ.pop(name, None)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail the run if any test is skipped")


def pytest_sessionstart():
    """A sandbox cannot write bytecode, so each template would compile the guest's code again."""
    for folder in ("gateway", "interpreter", "kernel-image"):
        compileall.compile_dir(REPOSITORY / folder, quiet=2)


def pytest_sessionfinish(session):
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped")
    if skipped and session.config.getoption("--no-skips"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_collection_modifyitems(items):
    def applies(item):
        return not item.get_closest_marker("process_only") or item.callspec.params["backend"] == "process"

    items[:] = filter(applies, items)


# Where a backend cannot run, its own file of tests is skipped with the reason.
@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    """Every test that reaches this fixture is part of the contract that each backend must keep."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "process":
            patch.setenv("FIRECELL_DATA_DIR", str(IMAGE_DATA_DIR))
            # Gateways then find the warm snapshot made.
            Sandbox(backend=request.param).close()
        yield request.param


@pytest.fixture(autouse=True)
def _image_only_for_the_contract(request, monkeypatch):
    """The `backend` fixture lasts through the tests that do not use it."""
    if "backend" not in request.fixturenames:
        monkeypatch.delenv("FIRECELL_DATA_DIR", raising=False)


@pytest.fixture
def new_box(backend):
    return functools.partial(Sandbox, backend=backend)


@pytest.fixture
def box(new_box):
    with new_box() as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def gateway(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with Gateway(folder, f"--backend={backend}", "--pool=1", env={"CANARY_SECRET": "canary-value"}) as running:
        yield running


@pytest.fixture(params=["embedded", "remote"])
def where(request, backend):
    """Arguments for a Sandbox, to show that both kinds behave alike."""
    if request.param == "embedded":
        return {"backend": backend}
    return {"url": request.getfixturevalue("gateway").url, "token": TOKEN}


@pytest.fixture
def any_box(where):
    with Sandbox(**where) as sandbox:
        yield sandbox
