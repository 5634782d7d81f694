"""Device code behind small interfaces, each with a plain torch twin."""
