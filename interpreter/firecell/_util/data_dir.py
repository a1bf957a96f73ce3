"""The folder that holds images, snapshots and the sockets of running sandboxes."""

import os
from pathlib import Path


def data_dir(chosen: Path | None = None) -> Path:
    user_data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(chosen or os.environ.get("FIRECELL_DATA_DIR") or Path(user_data, "firecell")).absolute()
