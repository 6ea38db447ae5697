"""Loading batches: the sample order, collation and the loader's workers."""
