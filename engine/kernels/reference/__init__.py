"""Plain torch: the CPU path, and the definition of what each GPU kernel computes."""
