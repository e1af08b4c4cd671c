"""Work that needs no server of its own: reading files and playing simulated visitors."""
