"""`tidelog demo`: a story told by real nodes, which checks what it claims."""
