"""Commands, terminals and watches on folders, as the host sees them."""
