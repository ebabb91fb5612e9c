"""Passes that rewrite a PIR program in place. They need Paddle 3."""

__all__: list[str] = []
