"""The op records. Every module here is loaded, and registers what it defines."""
