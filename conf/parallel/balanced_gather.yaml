strategy: balanced_gather
