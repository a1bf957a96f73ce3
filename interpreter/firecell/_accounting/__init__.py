"""Capacity of the host, and quotas of tenants."""
