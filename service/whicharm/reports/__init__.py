"""Reads the history, calls the statistics, and words the result."""
