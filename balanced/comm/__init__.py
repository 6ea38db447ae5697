"""Communication: copies and collectives between the devices of one process, and messages between ranks."""
