"""briskbert: a fast, repeatable BERT trainer."""

__version__ = "0.1.0"
