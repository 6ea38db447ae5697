"""SyncBatchNorm for uneven and empty shares, on any device.

`layers` takes a model's layers over. They are synchronised in `functional` where each replica runs its own backward
pass (`balanced`, `ddp`), and in `joint` where the caller runs one for all (the wrapper). Both compute with `kernels`.
"""
