"""The model zoo and tasks."""
