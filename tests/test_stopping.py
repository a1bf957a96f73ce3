"""What a gateway keeps by default when it is stopped or hung up on."""

import os
import re
import signal

import psutil
import pytest

from restart_support import Site
from support import is_running

pytestmark = pytest.mark.process_only


@pytest.fixture
def site(backend, tmp_path):
    with Site(tmp_path, backend) as site:
        yield site


def printed_token(site):
    return re.search(r"token: (\w+)", site.gateway.log.read_text())[1]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_keeps_sandboxes_their_cells_and_the_generated_token(site, how):
    site.start(token="", on_stop=None)
    site.http.headers["Authorization"] = f"Bearer {(token := printed_token(site))}"
    box, log = site.create(), site.gateway.log
    site.run(box, "x = (n for n in [7])")
    cell = site.begin(box, "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint(next(x))")
    site.stop(how)
    assert re.search("left 1 sandboxes running.*--on-stop destroy", log.read_text())

    site.start(token="")
    site.http.headers["Authorization"] = f"Bearer {token}"
    site.write(box, "go")
    assert site.outcome(box, cell)["stdout"] == "begun\n7\n"
    site.stop(how)
    assert site.running() == set()

    site.start(token="")
    assert printed_token(site) != token


def test_a_stop_pauses_if_the_host_is_shutting_down(site):
    (systemctl := site.folder / "systemctl").write_text("#!/bin/sh\necho stopping; exit 1\n")
    systemctl.chmod(0o755)
    site.start(on_stop=None, env={"PATH": f"{site.folder}:{os.environ['PATH']}"})
    box = site.create()
    site.run(box, "x = 1")
    site.stop(signal.SIGTERM)
    assert site.running() == set()
    site.start()
    assert (site.states(), site.value(box, "x")) == ({box: "paused"}, "1")


def test_an_ignored_hangup_stays_ignored(site):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        site.start()
    finally:
        signal.signal(signal.SIGHUP, before)
    box = site.create()
    site.run(box, "x = 1")
    gateway = psutil.Process(site.gateway.process.pid)
    (custodian,) = gateway.children()
    hit = [gateway, custodian, *custodian.children()]
    for process in hit:
        process.send_signal(signal.SIGHUP)
    assert [site.value(one, "'x' in dir()") for one in (box, site.create())] == ["True", "False"]
    assert all(map(is_running, hit))
