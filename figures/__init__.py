"""Results in, matplotlib figures and HTML pages out. Nothing here computes a result."""
