"""The networks. They take keyword arguments, never a config."""
