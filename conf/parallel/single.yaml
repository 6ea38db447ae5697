strategy: single
