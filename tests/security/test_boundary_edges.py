"""Less usual ways past the network policy, a credential's hiding, a source's bounds and `output_mb`."""

import shutil
import subprocess
import sys

import pytest

from firecell import Sandbox
from firecell._datasources.origin import Entry, OriginError, as_tree
from firecell._egress.scrubbing import encodings_of, scrub
from support import stdout_of
from support.jupyter import Client, contents

IN_A_NETWORK_OF_ITS_OWN = """
import ipaddress, pathlib, subprocess, sys
from firecell._egress.dialer import Dialer
steps = '''link set lo up
link add v0 type veth peer name v1
link set v0 up
link set v1 up
address add 9.1.1.1/24 dev v0
address add 9.1.1.2/24 dev v0
'''
if subprocess.run([sys.argv[1], '-batch', '-'], input=steps, text=True).returncode == 0:
    for binds_any in '01':
        pathlib.Path('/proc/sys/net/ipv4/ip_nonlocal_bind').write_text(binds_any)
        print(*(Dialer(None).is_host_address(ipaddress.ip_address(f'9.1.1.{last}')) for last in (1, 2, 3)))
"""


def test_an_interfaces_second_address_is_the_hosts_too():
    if not (ip := shutil.which("ip", path="/usr/sbin:/usr/bin:/sbin:/bin")):
        pytest.skip("it needs `ip`")
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", IN_A_NETWORK_OF_ITS_OWN, ip]
    if not (found := subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout):
        pytest.skip("no veth device can be made here")
    assert found == "True True False\n" * 2


@pytest.mark.parametrize("echo", [rb"k+e\u0026y/1234==", rb"k+e\u0026y/1234\u003d\u003d", rb"k\u002Be\u0026y/1234=="])
def test_an_echo_in_the_json_of_other_languages_is_scrubbed(echo):
    assert scrub(echo, encodings_of("k+e&y/1234==")) == b"*" * len(echo)


def test_the_folders_that_keys_imply_are_refused_as_soon_as_they_are_too_many():
    def check_count(count):
        if count > 100:
            raise OriginError(count)

    with pytest.raises(OriginError, match=r"^120$"):
        as_tree({f"{number}/" + "a/" * 59 + "key": Entry("file") for number in range(100)}, check_count)


def test_a_source_lacks_the_credential_beside_it_and_old_policies_leave_no_variables(backend, tmp_path, monkeypatch):
    (folder := tmp_path / "site").mkdir()
    (folder / "key").write_text("sk-test-4f9c2b7a1e")
    (config := folder / "firecell.toml").write_text("""
        [[data]]
        name = "site"
        path = "."
        [[upstreams]]
        name = "api"
        url = "http://127.0.0.1:9"
        methods = ["GET"]
        paths = ["/"]
        credential_file = "key"
    """)
    config.with_name("shown").touch()
    monkeypatch.setenv("FIRECELL_CONFIG", str(config))
    variables = "import os; print([one for one in os.environ if one.startswith('FIRECELL_UPSTREAM')])"
    with Sandbox(backend=backend, data=["site"]) as box:
        assert stdout_of(box, "import os; print(os.listdir('/data/site'))") == "['shown']"
        box.pause()
        box.set_network(upstreams=["api"])
        assert stdout_of(box, variables) == "['FIRECELL_UPSTREAM_API']"
        box.set_network()
        box.restart()
        assert stdout_of(box, variables) == "[]"


def test_a_flood_of_tracebacks_meets_output_mb_and_a_cut_cell_still_shows_its_error(gateway):
    flood = """
for _ in range(40):
    try:
        raise ValueError('x' * 100_000)
    except ValueError:
        get_ipython().showtraceback()
"""
    with gateway.sandbox(limits={"output_mb": 1}) as box, Client(gateway, box.info().kernel_id, v1=True) as client:
        assert 5 <= len(contents(client.run(flood), "error")) <= 12
        (error,) = contents(client.run("print('x' * 2_000_000); 1 / 0"), "error")
        assert error["ename"] == "ZeroDivisionError"
