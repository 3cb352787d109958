"""Readers, the decoded cache, partitions and client blocks."""
