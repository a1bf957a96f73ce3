"""Send the host a sandbox's data sources as one detached mount. The template's root has no way to their folders."""

import json
import os
import socket
import sys

from firecell_guest import _data, _linux
from firecell_guest._jail.namespaces import MAX_PACKET_BYTES, enter_user_namespace, reporting_failure


def main() -> None:
    host = socket.socket(fileno=int(sys.argv[1]))
    with reporting_failure(host):
        plan = json.loads(host.recv(MAX_PACKET_BYTES))
        os.umask(0o022)
        if os.geteuid() == 0:
            _linux.unshare(_linux.CLONE_NEWNS)
        else:
            enter_user_namespace(0, _linux.CLONE_NEWNS)
        _linux.mount(None, "/", None, _linux.MS_REC | _linux.MS_PRIVATE)
        _data.assemble(plan["scratch"], plan["folders"])
        socket.send_fds(host, [b"{}"], [_linux.clone_tree(plan["scratch"])])


if __name__ == "__main__":
    main()
