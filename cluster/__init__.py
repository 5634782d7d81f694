"""Quire on Ray: actors, replicas, routing, the client and the command line."""
