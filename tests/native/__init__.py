"""The native modules: how they are loaded, what their handlers accept, and their threads."""
