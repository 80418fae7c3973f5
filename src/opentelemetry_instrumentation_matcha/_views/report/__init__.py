"""Shows the result of `matcha report`. `layout` builds the document, which a terminal or a `page` then draws."""
