"""The default learner: a rate for each variant and segment, apart from a base rate that moves."""
