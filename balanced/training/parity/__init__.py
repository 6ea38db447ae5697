"""`balanced check`: a few steps under a strategy, compared with a plain loop on one device."""
