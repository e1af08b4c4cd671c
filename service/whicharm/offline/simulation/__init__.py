"""Plays policies against known rates."""
