"""A sandbox's local addresses, and how a connection out of it travels.

The agent sends a `connection_waiting` event, and the host opens a `connection` stream. Each side then sends DATA frames
and an END, and the agent answers the host's END with a REPLY. A stream that closes without an END was cut.
"""

LOOPBACK = "127.0.0.1"
# What the sandbox's own name resolves to.
HOSTNAME_ADDRESS = "127.0.1.1"
PROXY_PORT = 3128
PROXY_URL = f"http://{LOOPBACK}:{PROXY_PORT}"
# Clients reach these without the proxy, so that a port where nothing listens refuses them as on any machine.
NO_PROXY_HOSTS = ("localhost", LOOPBACK, HOSTNAME_ADDRESS, "0.0.0.0", "::1")
PIECE_BYTES = 2**16
