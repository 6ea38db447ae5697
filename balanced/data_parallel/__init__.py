"""DataParallel's flow: replicate, scatter, run and gather."""
