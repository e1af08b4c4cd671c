"""Results and settings in plain words, which the dashboard and the command line share."""
