"""Plain types and the event loop. Nothing here imports torch."""
