"""More single-file scripts. Each stands alone, and can be copied out and changed."""
