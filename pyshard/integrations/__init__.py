"""Adapters for training frameworks, each imported only by those who use it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["lightning"])
