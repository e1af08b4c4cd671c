"""Serves decisions and rewards from Redis, which holds the working copy and logs events for the writer."""
