"""What `quire doctor --ranks` runs to show that several ranks can work together on this machine."""
