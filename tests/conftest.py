import compileall
import contextlib
import functools
import os

import pytest
from hypothesis import settings

from firecell import Sandbox
from support import BACKENDS, IMAGE_DATA_DIR, REPOSITORY, TOKEN, Gateway
from support.unit import forbid_processes_and_servers

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")

# A developer's own settings must not send the tests to a real gateway.
for name in ("FIRECELL_URL", "FIRECELL_TOKEN", "FIRECELL_BACKEND", "FIRECELL_CONFIG"):
    os.environ.pop(name, None)


UNIT = REPOSITORY / "tests/unit"
CONTRACT = REPOSITORY / "tests/contract"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail the run if any test is skipped")
    parser.addoption("--only", metavar="MARKER", help="run the tests with this marker, and import no other test file")


def pytest_sessionstart():
    """A sandbox cannot write bytecode, so each template would compile the guest's code again."""
    for folder in ("gateway", "interpreter", "kernel-image"):
        compileall.compile_dir(REPOSITORY / folder, quiet=2)


def pytest_sessionfinish(session):
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped")
    if skipped and session.config.getoption("--no-skips"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_ignore_collect(collection_path, config):
    """Unlike `-m`, `--only` leaves other files unread: the emulated host lacks the packages that they import."""
    marker = config.getoption("--only")
    if not marker or not collection_path.match("test_*.py"):
        return None
    is_implied = marker == "shared" or (marker == "on_gvisor" and collection_path.is_relative_to(CONTRACT))
    return None if is_implied or f"mark.{marker}" in collection_path.read_text() else True


def pytest_itemcollected(item):
    if "backend" in item.fixturenames:
        item.add_marker(pytest.mark.shared)
        if item.path.is_relative_to(CONTRACT) and not item.get_closest_marker("slow_on_gvisor"):
            item.add_marker(pytest.mark.on_gvisor)


def pytest_collection_modifyitems(items, config):
    def applies(item):
        is_process = hasattr(item, "callspec") and item.callspec.params.get("backend") == "process"
        return not any(
            map(item.get_closest_marker, ["not_on_process", "with_root"] if is_process else ["process_only"])
        )

    # A shared gateway may be running already, and then a test that uses it starts nothing.
    misplaced = [item.nodeid for item in items if item.path.is_relative_to(UNIT) and "backend" in item.fixturenames]
    if misplaced:
        raise pytest.UsageError(f"tests/unit is for tests without a sandbox, so move {misplaced}")
    items[:] = filter(applies, items)
    if marker := config.getoption("--only"):
        items[:] = (item for item in items if item.get_closest_marker(marker))
    if marker in ("on_gvisor", "on_firecracker"):
        # A gateway embeds the library, so the remote twin of such a test reaches all that depends on the backend.
        names = {item.nodeid for item in items}
        items[:] = (item for item in items if _remote_twin(item) not in names)


def _remote_twin(item):
    if hasattr(item, "callspec") and item.callspec.params.get("where") == "embedded":
        return item.nodeid.replace("-embedded", "-remote")
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Keep sandboxes and servers out of tests/unit, in fixtures of any scope too."""
    with forbid_processes_and_servers() if item.path.is_relative_to(UNIT) else contextlib.nullcontext():
        return (yield)


# Where a backend cannot run, its own file of tests is skipped with the reason.
@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    """Run a test on each backend that is set up, or that FIRECELL_TEST_BACKENDS names."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "process":
            patch.setenv("FIRECELL_DATA_DIR", str(IMAGE_DATA_DIR))
            # Gateways then find the warm snapshot made.
            Sandbox(backend=request.param).close()
            if any(item.get_closest_marker("with_root") for item in request.session.items):
                Sandbox(backend=request.param, root=True).close()
        yield request.param


@pytest.fixture(autouse=True)
def _image_only_with_a_backend(request, monkeypatch):
    """Hide the image from tests that take no backend, since that fixture lasts for the whole session."""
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
