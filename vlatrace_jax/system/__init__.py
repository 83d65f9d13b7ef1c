"""The machine: its files, devices, network and compile cache."""
