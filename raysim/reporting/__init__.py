"""Progress, figures and HTML."""
