"""The processes that choose a replica for each request: the router and the gateway."""
