"""One module for each model family: how to read its config, tile images and place them."""
