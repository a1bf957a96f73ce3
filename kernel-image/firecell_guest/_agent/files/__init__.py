"""The file service: transfers, listings, watches, and the changes that each cell made."""
