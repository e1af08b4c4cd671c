"""Commits the events that Redis holds to SQL, runs the jobs that follow, and keeps Redis in step with SQL."""
