"""Opens users' own policies and worlds, and fills in what they leave out."""
