"""The HTTP API: decisions, OpenFeature and admin calls."""
