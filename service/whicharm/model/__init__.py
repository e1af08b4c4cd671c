"""What experiments, decisions and events are, and their rules. No I/O."""
