"""Gradient inversion, and differential privacy against it."""
