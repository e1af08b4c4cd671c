"""The HTTP server of each worker: it answers decisions on its event loop, and hands all else to Flask."""
