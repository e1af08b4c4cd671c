"""Copies events from Redis to SQL, reloads Redis from SQL, runs background jobs and sends webhooks."""
