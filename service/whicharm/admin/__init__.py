"""What an operator asks for: changes to experiments, erasures and audits."""
