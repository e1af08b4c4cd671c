"""Reads the settings, builds the service's objects, and runs the processes of `serve`."""
