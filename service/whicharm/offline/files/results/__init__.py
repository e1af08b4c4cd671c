"""Reads the results of a finished test, in any of the shapes that people keep them in."""
