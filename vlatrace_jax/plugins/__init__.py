"""Opens users' policies and environments, and fills in what they leave out."""
