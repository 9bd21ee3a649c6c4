"""What is trained: one file a task, behind the `Task` protocol."""
