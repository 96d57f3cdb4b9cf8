"""Files, locks, processes, logging and random streams."""
