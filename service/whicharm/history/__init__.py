"""Reads and writes the history: the SQL record of definitions, trials, rewards and their rollups."""
