"""Plays policies against a known truth, with the service's own learners and sequential test."""
