"""The values of `env` stay out of the log and of what guests report, and erase nothing that the host saw."""

import pytest
from e2b_code_interpreter import Sandbox as E2bSandbox

from support import Gateway, stdout_of
from support.e2b import pointed_at
from support.hooks import executions, write_config
from support.jupyter import Client
from support.network import Web, serving
from support.package import add_wheel
from support.restart import Site

SECRET, OTHER = "sk-live-4f9a7c21e8b3", "pw-0d6e5b1972aa"
MASK = "[masked:KEY]"
PASS_ON = "import os, subprocess; key = os.environ.get('KEY') or key; subprocess.run(['true', key])"


def trail_of(gateway, sandbox_id):
    return gateway.http.get(f"/v1/sandboxes/{sandbox_id}/audit").text


def test_what_the_guest_reports_is_masked_and_what_the_host_saw_is_not(new_box, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRECELL_CONFIG", str(write_config(tmp_path, "[audit]\npath = 'trail/db'")))
    env = {"KEY": SECRET, "CODE": "subprocess.run", "HOST": "evil.invalid", "N" * 200: "12345678"}
    with new_box(env=env) as box, new_box() as stranger:
        run = box.run(f"{PASS_ON}; open(key + '.txt', 'w').close(); raise type('E' * 190 + key, (Exception,), {{}})")
        assert run.files[0].path == f"{SECRET}.txt"
        box.run("import urllib.request; urllib.request.urlopen('http://evil.invalid')")
        box.run("subprocess.run(['true', '12345678' * 240])")
        box.commands.run("touch left-$LATER", env={"LATER": OTHER})
        box.files.write("evil.invalid", "")
        stranger.run("!true subprocess.run")
        first, second, long, command = executions(box)
        assert ("subprocess.run" in first.code, first.error) == (True, "E" * 190 + MASK)
        assert (first.processes[0].command, first.files[0].path) == (["true", MASK], f"{MASK}.txt")
        assert (second.network[0].host, box.audit()[-1].details["path"]) == ("evil.invalid", "evil.invalid")
        assert long.processes[0].command[1].startswith("[masked:NNN")
        assert command.files[0].path == "left-[masked:LATER]"
        assert any("subprocess.run" in word for one in executions(stranger)[0].processes for word in one.command)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "trail").iterdir())
    assert (MASK.encode() in stored, SECRET[:10].encode() in stored, OTHER.encode() in stored) == (True, False, False)


def test_copies_and_later_cells_are_masked_too(new_box):
    with new_box(env={"KEY": SECRET}) as box, new_box() as plain:
        plain.run(PASS_ON, env={"KEY": OTHER})
        with box.fork()[0] as fork, new_box(checkpoint=box.checkpoint().id) as copy, plain.fork()[0] as plains:
            for one in (fork, copy, plain, plains):
                stdout_of(one, PASS_ON)
                assert executions(one)[-1].processes[0].command == ["true", MASK]


def test_e2bs_and_jupyters_variables_are_masked(gateway):
    with pointed_at(gateway), E2bSandbox.create(envs={"KEY": SECRET}) as box:
        box.run_code(PASS_ON)
        box.run_code(PASS_ON, envs={"KEY": OTHER})
    trails = [trail_of(gateway, box.sandbox_id)]
    kernel = gateway.http.post("/api/kernels", json={"env": {"KEY": SECRET}}).json()["id"]
    (sandbox,) = (one["id"] for one in gateway.http.get("/v1/sandboxes").json() if one["kernel_id"] == kernel)
    with Client(gateway, kernel) as client:
        client.run(PASS_ON)
    trails.append(trail_of(gateway, sandbox))
    gateway.http.delete(f"/api/kernels/{kernel}")
    assert [(one.count(MASK), SECRET in one, OTHER in one) for one in trails] == [(2, False, False), (1, False, False)]


def test_the_next_gateway_masks_too(backend, tmp_path):
    with Site(tmp_path, backend) as site:
        site.start()
        box = site.create(env={"KEY": SECRET})
        waiting = {"command": "until [ -e go ]; do sleep 0.05; done; touch $LATER", "env": {"LATER": OTHER}}
        command = site.ask("POST", f"sandboxes/{box}/commands", **waiting, background=True)["id"]
        site.restart()
        site.run(box, PASS_ON)
        site.write(box, "go")
        site.http.get(f"/v1/sandboxes/{box}/commands/{command}/events")
        trail = trail_of(site.gateway, box)
        assert (MASK in trail, "[masked:LATER]" in trail, SECRET in trail, OTHER in trail) == (True, True, False, False)
        site.ask("DELETE", f"sandboxes/{box}")


@pytest.mark.process_only
def test_a_password_in_a_url_reaches_the_index_and_nothing_that_is_kept(backend, tmp_path):
    (index := tmp_path / "index").mkdir()
    for name in ("first", "second"):
        add_wheel(index, name, "1.0", {f"{name}.py": ""})
    with (
        serving(Web, directory=index) as server,
        Gateway(tmp_path, f"--backend={backend}", "--pool=0", f"--allow-private={server.place}") as gateway,
        gateway.sandbox(network={"allow": [server.place]}) as box,
    ):
        assert box.install("first", index_url=f"http://me:p'w!@{server.place}/").installed == {"first": "1.0"}
        wheel = f"second @ http://{SECRET}@{server.place}/second/second-1.0-py3-none-any.whl"
        assert box.install(wheel).installed == {"second": "1.0"}
        assert {key for *_, key in server.seen} == {"Basic bWU6cCd3IQ==", "Basic c2stbGl2ZS00ZjlhN2MyMWU4YjM6"}
        kept = trail_of(gateway, box.id) + gateway.http.get(f"/v1/sandboxes/{box.id}/notebook").text
        assert ("w!" in kept, SECRET in kept, "http://me:" in kept) == (False, False, True)
