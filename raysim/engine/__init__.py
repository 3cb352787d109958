"""The driver, the coordinator, the workers and their pools."""
