"""All that runs inside a sandbox. Nothing here is public, and nothing here imports the host's packages."""
