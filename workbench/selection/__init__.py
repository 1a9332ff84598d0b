"""Which kernel and configuration a call gets. Nothing here measures."""
