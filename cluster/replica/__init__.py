"""One copy of a model: its HTTP ingress, its driver's actor and its load."""
