"""Many nodes as one gateway: Ray for membership and placement, PostgreSQL for ownership, and S3 for snapshots."""
