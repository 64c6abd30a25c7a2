"""A request's images, and the vision encoder that embeds them."""
