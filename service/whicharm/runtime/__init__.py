"""Settings, wiring, and the processes that `serve` runs."""
