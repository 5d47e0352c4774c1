"""Images on their way to an encoder: reading them, and cutting them into the tiles that it takes."""
