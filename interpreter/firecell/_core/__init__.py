"""All that is above the door, written once for every backend."""
