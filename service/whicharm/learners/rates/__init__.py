"""The default learner: estimates each variant's rate in each segment, allowing for a moving base rate."""
