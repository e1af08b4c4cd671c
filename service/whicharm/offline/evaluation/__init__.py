"""Estimates from a log what another policy would have earned."""
