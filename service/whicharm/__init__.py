"""Whicharm: a self-hosted decision service for A/B tests."""
