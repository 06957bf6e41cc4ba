"""A node's events on disk.

Writes go to the tail, a segment. A full or old one is sealed, and is then history: it is packed
into compressed runs, and packs are merged, in the background. Files are named by the segments that
they hold, and together cover every number from the oldest kept to the tail, once.

What follows from the records (channels, held ranges, consumers) is in the state log, as a summary
of each sealed segment. So a start reads that and the tail, and retention removes a file without
reading it.

The writer (`journal.py`) alone adds, replaces and removes files. The reader (`replay.py`) reads
them, prepares packs for the writer to swap in, and keeps the index.
"""
