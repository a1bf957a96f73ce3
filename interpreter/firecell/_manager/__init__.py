"""The manager of live sandboxes, its pools, its recovery after a restart, and one caller's view of it."""
