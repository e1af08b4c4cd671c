"""Reads a finished test's results, which have a row per user, a row per variant or a column per variant."""
