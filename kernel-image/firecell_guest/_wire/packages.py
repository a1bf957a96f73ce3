"""Where a sandbox's own Python packages go, and how its kernel speaks of them."""

# The sandbox's `python`: a read-only virtual environment that lays the folder below over the image's packages.
ENVIRONMENT = "/opt/firecell/user-python"
STARTUP = f"{ENVIRONMENT}/startup"
# On the sandbox's own storage, so that it counts as disk and is in snapshots, and outside the home, which is watched.
PREFIX = "/var/cache/packages"
# The host sets this variable where start-up files and variables would run code that no hook has seen.
NO_STARTUP_CODE = "FIRECELL_NO_STARTUP_CODE"
WARNING_START = "firecell warning: "
