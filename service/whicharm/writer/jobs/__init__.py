"""Background work on one experiment at a time. `runner.py` lists the jobs."""
