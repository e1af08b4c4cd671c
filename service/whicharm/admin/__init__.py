"""Carries out an operator's requests: changes to experiments, erasures and audits."""
