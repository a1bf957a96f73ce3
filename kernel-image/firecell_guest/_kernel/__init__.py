"""The kernel: ipykernel, split so that all but its sockets and threads is ready before a fork."""

import os

from firecell_guest._interpreter import startup

startup.start_recording()
# Otherwise loading pyarrow, as pandas does, starts a thread, and the template must have none when it forks.
os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
