"""The dashboard: HTML pages, served at /."""
