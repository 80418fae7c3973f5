"""Shows results: as text, as JSON, as a page or on the live screen.

`document` has the blocks that a result is laid out in, `figures` writes numbers and names, and `stdout` prints. Every
other module is the view of one command's result.
"""
