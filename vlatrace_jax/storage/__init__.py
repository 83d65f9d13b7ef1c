"""What a folder stores: its manifest, its journal and its artifacts."""
