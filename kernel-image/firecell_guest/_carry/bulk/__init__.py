"""Large values in a snapshot: saved in pieces and without a copy, and mapped when they load."""
