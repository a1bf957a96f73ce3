"""Read the notebooks and scripts that `firecell run` and `firecell eval` are given."""
