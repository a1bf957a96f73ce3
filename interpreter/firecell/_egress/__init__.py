"""The egress proxy, which is a sandbox's only way to reach a network, and the policy that it enforces."""
