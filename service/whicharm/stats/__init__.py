"""The sums and distributions that learners and inference both start from. No I/O."""
