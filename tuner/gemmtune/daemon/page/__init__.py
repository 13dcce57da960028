"""The page that the daemon serves and `gemmtune report` saves: HTML and SVG, with no script."""
