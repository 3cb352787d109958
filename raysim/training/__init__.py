"""Local steps and evaluation on one device."""
