"""Commands and links of a gateway that is killed, as the next one finds them."""

from types import SimpleNamespace

import pytest
from websockets.exceptions import ConnectionClosed

from firecell import Sandbox
from support import TOKEN, stdout_of, wait_for
from support.command import ECHO
from support.hooks import executions
from support.network import Web, serving
from support.ports import PortClient, secret_of
from support.programs.port_app import PORT, start_in
from support.restart import Site


@pytest.fixture(scope="module")
def left(backend, tmp_path_factory):
    """The first gateway's settings for ports are not the second's."""
    folder = tmp_path_factory.mktemp("handover")
    config = folder / "firecell.toml"
    config.write_text('[ports]\norigin = "https://*.preview.test"')
    with serving(Web, directory=folder) as outside, Site(folder, backend) as site:
        arguments = (f"--allow-private={outside.place}", f"--config={config}")
        site.start(*arguments)
        served, busy = (
            start_in(site.gateway.sandbox(network={"forwards": {"db": outside.place}})),
            site.gateway.sandbox(),
        )
        link = served.ports.link(PORT)
        waiting, timed = busy.commands.start(ECHO, stdin=True), busy.commands.start("sleep 600", timeout=0.5)
        config.write_text("[ports]\nconnections_per_sandbox = 1")
        site.restart(*arguments)
        served, busy = (Sandbox.connect(box.id, site.gateway.url, TOKEN) for box in (served, busy))
        yield SimpleNamespace(
            site=site, outside=outside, served=served, link=link, busy=busy, waiting=waiting.id, timed=timed.id
        )


def test_commands_go_on_without_a_gateway_and_the_next_completes_their_entries(left):
    box = left.busy
    wait_for(lambda: [one.status for one in executions(box)] == ["running", "timeout"])
    (command := box.commands.get(left.waiting)).write("again\n")
    command.close_stdin()
    assert (command.wait().stdout, box.commands.get(left.timed).wait().status) == ("ready\nagain\n", "timeout")
    assert [(one.code, one.status) for one in executions(box)] == [(ECHO, "ok"), ("sleep 600", "timeout")]


def test_a_link_outlasts_the_gateway_under_the_new_settings_and_never_reaches_a_forward(left, backend):
    site, box = left.site, left.served
    assert left.link.url.startswith(f"https://{PORT}-{box.id}.preview.test/?")
    forward = stdout_of(box, "import os; print(os.environ['FIRECELL_FORWARD_DB'].split(':')[1])")
    assert (PortClient.by_token(site.gateway, box.id, forward).http.get("/").status_code, left.outside.seen) == (
        403,
        [],
    )
    way = PortClient(f"{site.gateway.url}/preview/{secret_of(left.link)}")
    with way.socket() as line:
        assert way.http.get("/").json()["code"] == "capacity-exceeded"
        box.pause(accept_loss=True)
        with pytest.raises(ConnectionClosed):
            line.recv(60)
    assert way.http.get("/").status_code == 200
    assert box.info().state == "running"
    site.ask("DELETE", f"sandboxes/{box.id}")
    assert way.http.get("/").status_code == 401
