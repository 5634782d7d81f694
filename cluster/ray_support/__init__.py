"""Every use of Ray's private parts, which is why Ray's release is pinned."""
