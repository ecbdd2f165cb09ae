"""DeAL and ARGS, and the pacing of their rounds."""
