"""A trainer's routes, and their client. They exist only on a server with an admin key."""
