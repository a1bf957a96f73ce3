"""The pipeline that every execution passes, and the records that it leaves."""
