"""The `whicharm` commands, which parse options, call the other packages and print."""
