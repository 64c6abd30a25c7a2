"""Plain data that the layers share."""
