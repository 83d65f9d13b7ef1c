"""The benchmarks on which a family's inputs and outputs differ from LIBERO."""

# LIBERO-CF is run with the checkpoints and statistics of these suites.
TRAINED_ON = {
  "libero_cf_spatial": "libero_spatial",
  "libero_cf_spatial_focused": "libero_spatial",
  "libero_cf_ood": "libero_spatial",
  "libero_cf_object": "libero_object",
  "libero_cf_long": "libero_10",
}

# These are reached through `vlatrace serve`.
CALVIN, BRIDGE, ROBOTWIN = SERVED = ("calvin", "simpler_bridge", "robotwin")
