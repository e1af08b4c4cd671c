"""Learns which variant suits whom, by a hierarchical logistic regression that mutes useless features."""
