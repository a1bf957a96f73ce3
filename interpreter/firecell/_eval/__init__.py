"""`firecell eval`: run notebooks as evaluations, through the SDK."""
