"""Training criteria. Each passes a task to the trainer."""
