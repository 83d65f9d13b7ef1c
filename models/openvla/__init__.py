"""OpenVLA (Kim et al., 2024)."""
