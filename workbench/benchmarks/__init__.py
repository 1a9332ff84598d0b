"""Every table of docs/performance.md."""
