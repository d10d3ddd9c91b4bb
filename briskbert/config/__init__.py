"""Options: declared once in `sections`, resolved from flags, presets and defaults into `Options`."""
