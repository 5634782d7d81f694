"""What every route needs from HTTP, whatever its protocol."""
