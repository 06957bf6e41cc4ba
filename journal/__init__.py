"""What a node keeps on disk: records, segments, recovery, indexes and retention."""
