"""Turns settings into Ray Serve applications, and starts them."""
