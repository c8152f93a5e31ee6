"""TileLang operators for DeepSeek-style models."""
