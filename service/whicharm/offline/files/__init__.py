"""Reads users' CSV and JSON Lines files."""
