"""The `firecell` command."""
