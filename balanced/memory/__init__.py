"""Device memory: budgets, meters, the solver, the retry after OOM and the chunked loss."""
