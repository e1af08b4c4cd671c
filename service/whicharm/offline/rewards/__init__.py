"""`whicharm rewards`: checks a file of rewards, and then sends it to the service."""
