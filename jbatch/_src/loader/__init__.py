"""The one `Loader`: protocols, epochs, state, placement, prefetch, prediction and reports."""
