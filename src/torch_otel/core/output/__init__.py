"""Who this process is, its options, and where its data goes."""
