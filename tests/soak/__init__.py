"""Real power cuts: `python -m soak CUTS`, as root, in `tests`.

A node runs under the load of `tidelog chaos`, on an ext4 image. A cut kills it and carries on with
a copy of the image, which lacks all that the kernel had not written. The clients and their ledger
stay outside. A cut never tears a write or reorders those of one sync: the simulation does that.
"""
