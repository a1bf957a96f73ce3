"""A program that sends the host a sandbox's data sources as a detached mount, as the template cannot reach them."""

import json
import os
import socket
import sys

from firecell_guest._jail.namespaces import MAX_PACKET_BYTES, enter_user_namespace, reporting_failure
from firecell_guest._system import data_sources, linux


def main() -> None:
    host = socket.socket(fileno=int(sys.argv[1]))
    with reporting_failure(host):
        plan = json.loads(host.recv(MAX_PACKET_BYTES))
        os.umask(0o022)
        if os.geteuid() == 0:
            linux.unshare(linux.CLONE_NEWNS)
        else:
            enter_user_namespace(0, linux.CLONE_NEWNS)
        linux.mount(None, "/", None, linux.MS_REC | linux.MS_PRIVATE)
        data_sources.assemble(plan["scratch"], plan["folders"])
        socket.send_fds(host, [b"{}"], [linux.clone_tree(plan["scratch"])])


if __name__ == "__main__":
    main()
