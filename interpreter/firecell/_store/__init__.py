"""What a gateway keeps in its data directory, so that the next one carries on. Embedded sandboxes use none of it."""
