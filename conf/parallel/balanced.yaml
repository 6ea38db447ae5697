strategy: balanced
