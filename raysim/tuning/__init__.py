"""Searches and studies, on Ray Tune and Optuna."""
