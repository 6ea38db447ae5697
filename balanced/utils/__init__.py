"""What every layer needs: errors, units, nested values, seeding, a run's files and torch's private interfaces."""
