"""The files that `bestrq new-task` copies."""
