"""What a release can do beyond release 1. Each side lists its own in `Welcome` or `Greet`.

Release 1 hangs up on a tag that it does not know, so a message that names a `feature` is sent only
to a side that listed it. It also drops trailing fields in silence, so such a field can be a hint,
and never changes what a message means.
"""

PAGES = "pages"
"""Consumers and the catalog can be listed a page at a time."""

LANES = "lanes"
"""After the greetings, two peers speak through a pipe, in lanes, and push what is new."""

COPIES = "copies"
"""A client can wait until peers have its events."""

POLICIES = "policies"
"""A client can ask for each subject's latest event, and for what waits on each channel."""

LISTS = "lists"
"""A filter can name several channels."""

LEDGERS = "ledgers"
"""The node keeps a pool's tries, what it finished out of order, and its dead letters' fates."""

FEATURES = (PAGES, LANES, COPIES, POLICIES, LISTS, LEDGERS)
