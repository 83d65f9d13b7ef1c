"""The checks of `vlatrace selftest`."""
