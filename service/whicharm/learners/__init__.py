"""The learners, which turn outcomes into allocations and estimates. No I/O."""
