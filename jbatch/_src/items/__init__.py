"""`ItemLoader` and `StaticCollater`."""
