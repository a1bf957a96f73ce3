"""Sandboxes with root: its commands, `sudo`, apt, what keeps its changes, and who may have it."""

import re
from types import SimpleNamespace

import pytest

from firecell import InvalidRequest, Sandbox
from support import TOKEN, Gateway, stdout_of, wait_for
from support.command import read_until, result_of, started
from support.hooks import ObedientHook, executions, write_config
from support.hooks import serving as serving_hook
from support.network import Web, serving
from support.package import add_wheel, write_repository

# Each line is followed by what it prints.
SUDO_SCRIPT = r"""
cd /tmp; export MINE=kept OTHER=other
echo piped | sudo -n -S tee /etc/by-sudo | tr a-z A-Z; stat -c %U /etc/by-sudo
> PIPED
> root
sudo -H A='b c' sh -c 'echo $(id -un) $PWD $HOME $SUDO_USER $A ${MINE-dropped} $http_proxy; exit 7'; echo $?
> root /tmp /root user b c dropped http://127.0.0.1:3128
> 7
sudo -E sudo --preserve-env=MINE -u nobody sh -c 'echo $(id -un) $SUDO_USER $MINE ${OTHER-dropped}'
> nobody root kept dropped
sudo -i echo '$PWD' 'a;b' '$0'; echo 'command -v python' | env -i /usr/bin/sudo -s
> /root a;b -bash
> /opt/firecell/user-python/bin/python
sudo -v && sudo -k && sudo absent 2>&1; sudo -u absent id 2>&1; echo $?
> sudo: absent: command not found
> sudo: unknown user absent
> 1
"""


@pytest.fixture(scope="module")
def world(backend, tmp_path_factory):
    (served := (folder := tmp_path_factory.mktemp("root")) / "served").mkdir()
    greet = {"usr/bin/greet": "#!/bin/sh\necho hello from $(id -un)\n"}
    write_repository(served, "greet", greet, postinst="echo greeter:x:99:99::/:/bin/sh >> /etc/passwd")
    add_wheel(served, "punctuation", "1.0", {"punctuation.py": "MARK = '!'"})
    with serving(Web, directory=served) as server, serving_hook(hook := ObedientHook()) as url:
        settings = f'[hooks]\nallow_uninspected = ["terminals"]\n[[hooks.before]]\nurl = "{url}"'
        options = (f"--allow-private={server.place}", f"--config={write_config(folder, settings)}")
        with Gateway(folder, f"--backend={backend}", "--pool=0", *options) as gateway:
            yield SimpleNamespace(gateway=gateway, place=server.place, hook=hook)


@pytest.fixture(scope="module")
def rooted(world):
    with world.gateway.sandbox(root=True) as box:
        yield box


def output_of(box, script, **options):
    result = box.commands.run(script, **options)
    assert result.exit_code == 0, result
    return result.stdout


def sleepers(box):
    return box.commands.run(["pgrep", "--count", "--exact", "sleep"]).stdout.strip()


@pytest.mark.with_root
@pytest.mark.on_firecracker
def test_commands_and_sudo_run_as_root_and_hooks_and_the_trail_know_it(world, rooted):
    info = rooted.info()
    assert (info.root, info.soft_limits[-2:]) == (True, ["processes", "open_files"])
    assert output_of(rooted, "umask 077; echo $(id -un) $HOME > mine", user="root", terminal=(24, 80)) == ""
    assert rooted.files.read("mine") == b"root /root\n"
    question = world.hook.last("before")
    assert (question["root"], question["submission"]["details"]["user"]) == (True, "root")
    assert executions(rooted)[-1].details["user"] == rooted.commands.list()[-1].user == "root"
    assert rooted.audit()[0].details["root"] is True

    lines = SUDO_SCRIPT.strip().splitlines()
    script = "\n".join(line for line in lines if line[0] != ">")
    assert output_of(rooted, script).splitlines() == [line[2:] for line in lines if line[0] == ">"]
    cell = "import os\nprint(os.getresuid())\n!sudo sh -c 'test -t 1 && id -un'"
    assert stdout_of(rooted, cell).split() == ["(1000,", "1000,", "1000)", "root"]


@pytest.mark.with_root
@pytest.mark.on_firecracker
def test_signals_kills_and_a_terminals_keys_reach_what_sudo_runs(rooted):
    trapping, events = started(
        rooted, "sudo sh -c 'trap \"exit 5\" TERM; sleep 999 & until pgrep -x sleep; do :; done; echo ready; wait'"
    )
    for name, state in (("SIGSTOP", "T"), ("SIGCONT", "S")):
        trapping.send_signal(name)
        wait_for(lambda: rooted.commands.run("ps -o state= -C sleep").stdout == f"{state}\n")  # noqa: B023
    trapping.send_signal("SIGTERM")
    assert result_of(events).exit_code == 5

    leaving = "sudo -u nobody setsid -f sleep 999; sudo sh -c 'echo ready; exec sleep 999'; true"
    killed, events = started(rooted, leaving)
    wait_for(lambda: sleepers(rooted) == "2")
    killed.kill()
    assert result_of(events).signal == "SIGKILL"
    wait_for(lambda: sleepers(rooted) == "0")
    assert rooted.commands.run("setpriv --reuid=7 sleep 999", user="root", timeout=1).status == "timeout"

    shell, events = started(rooted, "sudo -s; stty -a", ready="# ", terminal=(24, 80))
    shell.resize(50, 132)
    shell.write("until stty size | grep 132; do :; done; sh -c 'echo $(id -un) sleeps; exec sleep 999'\n")
    assert "50 132" in read_until(events, "root sleeps")
    shell.write("\x03")
    read_until(events, "# ")
    shell.write("echo status $?; exec seq 20000\n")
    read_until(events, "status 130")
    assert re.search(r"\n20000\s.* icanon ", result_of(events).stdout, re.DOTALL)

    for event in rooted.stream("!sudo sh -c 'echo ready; exec sleep 999'"):
        if "ready" in getattr(event, "text", ""):
            rooted.interrupt()
    wait_for(lambda: sleepers(rooted) == "0")


@pytest.mark.with_root
@pytest.mark.on_firecracker
def test_apt_obeys_the_network_policy_and_what_it_installs_is_kept(world, rooted):
    assert "deb.debian.org" in output_of(rooted, "cat /etc/apt/sources.list.d/*")
    source = f"echo 'deb [trusted=yes] http://{world.place} ./' > /etc/apt/sources.list"
    output_of(rooted, f"rm /etc/apt/sources.list.d/*; {source}", user="root")
    rooted.set_network()
    refused = rooted.commands.run("sudo no_proxy= apt-get update --error-on=any -o Acquire::Retries=0")
    assert (refused.exit_code, [contact.outcome for contact in refused.network]) == (100, ["refused"]), refused
    rooted.set_network([world.place])
    installed = rooted.commands.run("sudo apt-get update && sudo apt-get install -y greet")
    assert (installed.exit_code, [contact.outcome for contact in installed.network]) == (0, ["allowed"]), installed

    waiting, _ = started(rooted, "sudo -u greeter sh -c 'echo ready; until [ -e /tmp/go ]; do sleep 1; done; greet'")
    checkpoint = rooted.checkpoint()
    output_of(rooted, "sudo rm /usr/bin/greet")
    with pytest.raises(InvalidRequest, match="the checkpoint has `root`"):
        world.gateway.sandbox(checkpoint=checkpoint, root=False)
    with world.gateway.sandbox(checkpoint=checkpoint) as copy:
        copy.pause()
        output_of(copy, "touch /tmp/go", user="root")
        assert copy.commands.get(waiting.id).wait().stdout == "ready\nhello from greeter\n"
        assert (output_of(copy, "sudo greet"), copy.info().root) == ("hello from root\n", True)
    waiting.kill()
    assert rooted.commands.run("greet").exit_code == 127


@pytest.mark.with_root
def test_what_roots_pip_installs_is_the_users_and_so_are_its_files_after_a_pause_without_memory(world):
    with world.gateway.sandbox(root=True, network={"allow": [world.place]}) as box:
        output_of(box, "sudo pip install punctuation", env={"PIP_INDEX_URL": f"http://{world.place}/"})
        assert output_of(box, "find /var/cache/packages -user root") == ""
        output_of(box, "mkdir -m 0 locked; echo kept | tee locked/file /etc/lost", user="root")
        box.pause(keep_memory=False)
        assert stdout_of(box, "import punctuation; print(punctuation.MARK)") == "!"
        assert any("what root changed" in loss for loss in box.info().losses)
        assert output_of(box, "stat -c %U locked; sudo cat locked/file; test ! -e /etc/lost") == "user\nkept\n"


@pytest.mark.with_root
def test_e2bs_clients_get_root_where_the_operator_says_so(backend, tmp_path):
    import e2b

    from support.e2b import pointed_at

    config = write_config(tmp_path, "[e2b]\nroot = true")
    with Gateway(tmp_path, f"--backend={backend}", "--pool=0", f"--config={config}") as gateway, pointed_at(gateway):
        files, run = (sandbox := e2b.Sandbox.create()).files, sandbox.commands.run
        assert files.write("notes/a", "x", user="root").path == "/root/notes/a"
        assert run("echo $(id -un) $PWD $(stat -c %U:%G notes/a)", user="root").stdout == "root /root root:root\n"
        with pytest.raises(e2b.SandboxException, match="Permission denied"):
            files.write("/etc/b", "x")
        assert files.rename("notes", "/home/user/moved", user="root").owner == "root"
        assert files.read("moved/a") == "x"
        files.write("own/b", "y")
        files.rename("/home/user/own", "/opt/own", user="root")
        assert run("stat -c %U /opt/own /opt/own/b").stdout == "user\nuser\n"
        files.remove("/etc/apt", user="root")
        assert run("id -un; sudo ls /root /etc | grep -cx -e apt -e notes || true").stdout == "user\n0\n"
        trail = Sandbox.connect(sandbox.sandbox_id, gateway.url, TOKEN).audit()
        assert [one.details.get("user") for one in trail if one.event == "upload"] == ["root", None, None]


@pytest.mark.on_firecracker
def test_a_sandbox_without_root_has_no_way_to_it(box):
    assert (box.info().root, "processes" in box.info().hard_limits) == (False, True)
    with pytest.raises(InvalidRequest, match="has no root"):
        box.commands.run("id", user="root")
    with pytest.raises(InvalidRequest, match="not as 'nobody'"):
        box.commands.run("id", user="nobody")
    assert output_of(box, "sudo id 2>&1; grep -c sudo /proc/net/unix; grep CapPrm /proc/self/status").splitlines() == [
        "sudo: this firecell sandbox has no root",
        "0",
        "CapPrm:\t0000000000000000",
    ]


@pytest.mark.process_only
@pytest.mark.parametrize(
    ("limits", "reason"),
    [("", "process backend gives no `root`"), ("allow_root = false", "`limits.allow_root` is false")],
)
def test_root_is_refused_with_the_reason(new_box, tmp_path, monkeypatch, limits, reason):
    monkeypatch.setenv("FIRECELL_CONFIG", str(write_config(tmp_path, f"[limits]\n{limits}")))
    with pytest.raises(InvalidRequest, match=reason):
        new_box(root=True)
