"""Small members of the families, which `vlatrace train` makes."""
