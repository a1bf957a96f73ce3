"""HTTP/1.1 forwarding over any byte stream, shared by the egress and ingress proxies."""
