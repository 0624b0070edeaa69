"""From image files to tokens, and to the cells that the engine evaluates for them."""
