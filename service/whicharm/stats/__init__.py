"""The statistics, as pure functions on arrays. The service, the simulator and `evaluate` all call these."""
