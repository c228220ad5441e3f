"""Acts on a plant: the controllers, their limits, and what watches over them."""
