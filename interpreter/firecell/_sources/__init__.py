"""What `firecell run` and `firecell eval` take from the user's disk: notebooks, scripts, and files to upload."""
