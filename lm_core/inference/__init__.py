"""Running a trained model: scoring, tasks and generation."""
