"""Connecting to Ray and planning resources."""
