"""Shows why a vision-language-action robot policy acts as it does."""

__version__ = "0.1.0"
