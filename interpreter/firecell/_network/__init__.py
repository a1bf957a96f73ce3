"""The one way out of a sandbox: the host's proxy, and the rules that it keeps."""
