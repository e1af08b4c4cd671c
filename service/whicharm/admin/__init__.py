"""Carries out an operator's requests: changes to experiments and keys, erasures and audits."""
