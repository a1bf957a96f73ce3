"""`firecell mcp`: a sandbox as tools of the Model Context Protocol. It is a client of the SDK, like any other."""
