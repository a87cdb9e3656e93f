"""Every private name of torch that the engine uses, and every patch that it installs.

The names are looked up on import, so a torch that lacks one fails at once, and not mid-run.
"""
