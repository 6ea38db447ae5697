strategy: dp
