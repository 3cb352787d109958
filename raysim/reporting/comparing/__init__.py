"""Cells of runs compared: their scores, a verdict, and the tables and figures for a paper."""
