"""Which variant suits whom: a hierarchical logistic regression that shrinks useless features to nothing."""
