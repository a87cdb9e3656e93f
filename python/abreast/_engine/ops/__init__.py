"""Plans each torch function that meets a share, and runs it."""
