"""X-VLA (Zheng et al., 2025), as lerobot has it."""
