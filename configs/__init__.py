"""One flat file a task. Each has `get_config()` and `PRESETS`."""
