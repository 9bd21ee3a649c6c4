"""The training loop and the run directory. Nothing here knows a concrete task."""
