"""The socket between a replica and whoever holds its clients' streams: a gateway or a relay.

All calls share one connection, and all that one turn of the event loop says goes in one write. A
stream through a Serve handle would cost about a millisecond for each piece.
"""
