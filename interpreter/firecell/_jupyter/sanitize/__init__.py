"""Keep what a kernel displays from running script in the page of a client that trusts it. There is no I/O here."""
