"""Output specifications and buffers, and the gather that fills them from examples."""
