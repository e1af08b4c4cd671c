"""Reads users' CSV, Excel and JSON Lines files."""
