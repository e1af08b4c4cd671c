"""The HTTP API: decisions, OpenFeature, admin calls and probes."""
