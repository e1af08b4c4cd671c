"""SQL, the record: definitions, trials, rewards and their rollups."""
