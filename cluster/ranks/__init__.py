"""A model's workers as Ray actors, and the links to them."""
