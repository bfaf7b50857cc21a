"""The pipeline's tasks and its store: Python functions, wrapped as Prefect tasks."""
