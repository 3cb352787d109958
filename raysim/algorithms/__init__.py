"""The mathematics, one method a file."""
