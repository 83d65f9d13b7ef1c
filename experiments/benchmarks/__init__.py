"""The measurements of `vlatrace benchmark`."""
