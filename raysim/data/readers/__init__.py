"""One reader a format. Each gives the same thing: Arrow batches by split."""
