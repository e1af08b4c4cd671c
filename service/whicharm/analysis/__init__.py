"""Pure functions from evidence to what a report says."""
