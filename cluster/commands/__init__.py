"""The subcommands of `quire`. Each has a `run` that takes the options that were given."""
